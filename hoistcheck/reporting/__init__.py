"""Views of plans, reports and their differences."""
