"""The settings of Sphinx, with which `make docs` builds the site."""

project = "interference-monitor"
copyright = "2027, the interference-monitor authors"

extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
# A summary is 100 characters wide.
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}
myst_heading_anchors = 3

default_role = "code"  # Docstrings mark code with single backticks.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
python_maximum_signature_line_length = 90
add_module_names = False
toc_object_entries_show_parents = "hide"
