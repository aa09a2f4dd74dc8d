"""The IR rewrites that carry a plan out, and the audit that it held."""
