"""Code for single plugins, a module each. The plugin's row in `known.py` names its module."""
