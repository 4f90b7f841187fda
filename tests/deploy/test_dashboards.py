"""The dashboards against Grafana's published schema, which its npm package gives as TypeScript types."""

import json
import re
import subprocess

import pytest

from tests.deploy.tools import TOOLS
from tests.support.paths import ROOT

MODULES = TOOLS / "grafana/node_modules"
DASHBOARDS = {path.stem: path.read_text() for path in sorted(ROOT.glob("deploy/grafana/dashboards/*.json"))}
RAW = f"{MODULES}/@grafana/schema/dist/types/raw"
HEAD = f"""
import type {{ Dashboard, Panel, RowPanel }} from "{RAW}/dashboard/x/dashboard_types.gen";
import type {{ FieldConfig }} from "{RAW}/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";
// JSON holds the values of enums.
type Json<T> = T extends string ? `${{T}}` : T extends object ? {{ [Key in keyof T]: Json<T[Key]> }} : T;
"""


def complaints(dashboards, folder):
    """An object literal may have no key that its type lacks."""
    values = []
    for dashboard in map(json.loads, dashboards):
        values.append(("Dashboard", dashboard | {"panels": []}))
        for panel in dashboard["panels"]:
            values.append(("RowPanel" if panel["type"] == "row" else "Panel", panel))
            if panel["type"] == "timeseries":
                values.append(("FieldConfig", panel["fieldConfig"]["defaults"].get("custom", {})))
    lines = (f"const v{index}: Json<{kind}> = {json.dumps(value)};" for index, (kind, value) in enumerate(values))
    (folder / "check.ts").write_text(HEAD + "\n".join(lines))
    command = [MODULES / ".bin/tsc", "--strict", "--noEmit", "--skipLibCheck", "--lib", "es2020", "check.ts"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (bool(done.returncode), done.stderr) == (bool(done.stdout), "")
    return done.stdout


def test_the_schema_is_that_of_the_pinned_grafana():
    version = json.loads((MODULES / "@grafana/schema/package.json").read_text())["version"]
    assert f"image: grafana/grafana:{version}\n" in (ROOT / "deploy/compose.yaml").read_text()


def test_the_dashboards_obey_it(tmp_path):
    assert len(DASHBOARDS) == 3
    assert complaints(DASHBOARDS.values(), tmp_path) == ""


@pytest.mark.parametrize(("right", "wrong"), [("gridPos", "gridPosition"), ("normal", "stacked")])
def test_a_wrong_key_or_value_is_found(tmp_path, right, wrong):
    spoiled = [text.replace(f'"{right}"', f'"{wrong}"', 1) for text in DASHBOARDS.values()]
    assert re.search(wrong, complaints(spoiled, tmp_path))
