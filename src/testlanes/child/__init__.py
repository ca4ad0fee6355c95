"""What runs in the template and inside each pytest process."""
