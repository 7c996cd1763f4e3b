"""The query engine that the measures share. It may import `render` and `saeml_schema`.

`selection` resolves a query's filters, and `query_context` runs its SQL. `groups` assigns group IDs
to the sentences, `scan` reads their activations, and `pooling` aggregates them with `kernels`.
`comparison` compares two selections with the tests of `statistics`. `result_builder` assembles the
result, and `token_activations` reads the data of its heatmap.
"""
