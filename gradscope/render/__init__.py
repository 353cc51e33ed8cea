"""Findings and records in; text, pictures and pages out. Import the module you need: this one stays empty."""
