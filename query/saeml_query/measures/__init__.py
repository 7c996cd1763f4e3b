"""The measures behind the query methods. They may import `engine`, `render` and `saeml_schema`.

A measure takes a `Selection` and its options, whose defaults and documentation are on the method
in `saeml.api`, and returns a `Result`. Its SQL templates are in the `.sql` file of the same name.
"""
