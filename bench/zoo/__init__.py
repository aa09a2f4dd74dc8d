"""Published models, compiled as a new user would and run beside their own runtimes."""
