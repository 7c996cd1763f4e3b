"""The `sets` measure: lists the saved feature sets, or the features of the named ones."""

from dataclasses import replace

from saeml_query.arguments import Names, list_twin_names, to_list
from saeml_query.engine.feature_sets import read_sets
from saeml_query.engine.result_builder import Rows, build_result_from_rows
from saeml_query.engine.selection import Selection
from saeml_query.render.result import Result
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import parse_columns


def list_sets(selection: Selection, name: Names) -> Result:
    if to_list(name):
        features = read_sets(selection.context, selection.saes, name)
        return build_result_from_rows(
            replace(selection, saes=[sae for sae in selection.saes if sae.name in features]),
            lambda sae: [(feature,) for feature in features[sae.name].tolist()],
            parse_columns("feature INTEGER"),
        )
    table = selection.context.require_table("feature_sets")
    sql = f"SELECT sae, name, count(*), min(origin) FROM {table} GROUP BY sae, name ORDER BY name"
    rows = selection.context.execute(sql).fetchall()
    columns = parse_columns("name VARCHAR, features BIGINT, origin VARCHAR")

    def list_rows(sae: Sae) -> Rows:
        own_names = {row[1] for row in rows if row[0] == sae.name}
        twins = list_twin_names(selection.context.manifest, sae)
        return [row[1:] for row in rows if row[0] in ([sae.name] if row[1] in own_names else twins)]

    return build_result_from_rows(selection, list_rows, columns)
