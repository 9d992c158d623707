// Reads dashboards as a JSON list on stdin, and prints a JSON list of what Grafana's types and registries reject in each.
const fs = require("node:fs");
const path = require("node:path");
const ts = require("typescript");
const grafana = require("./grafana.cjs");

const PANELS = { heatmap: "Heatmap", stat: "Stat", table: "Table", timeseries: "TimeSeries", "state-timeline": "StateTimeline" };
const UNITS = grafana.getValueFormats().flatMap((category) => category.submenu.map((format) => format.value));

const PRELUDE = `
import * as Schema from "@grafana/schema";
${Object.values(PANELS)
  .map((name) => `import * as ${name} from "@grafana/schema/dist/esm/raw/composable/${name.toLowerCase()}/panelcfg/x/${name}PanelCfg_types.gen";`)
  .join("\n")}
// As JSON spells it: enums are their values, and Grafana fills in what is absent.
type Json<T> = unknown extends T ? unknown
  : T extends string ? \`\${T}\` : T extends (infer Item)[] ? Json<Item>[]
  : T extends object ? { [Key in keyof T]?: Json<T[Key]> } : T;
declare function is<T>(value: Json<T>): void;
// The schema leaves these to the Prometheus data source.
type Annotation = Schema.AnnotationQuery & { expr: string; titleFormat: string; useValueForTime: boolean };
`;

/** A panel's defaults and each override, all in the shape of the defaults. */
function fieldConfigs({ fieldConfig: { defaults, overrides } }) {
  const asConfig = ({ id, value }) => (id.startsWith("custom.") ? { custom: { [id.slice(7)]: value } } : { [id]: value });
  return [defaults, ...overrides.flatMap((override) => override.properties.map(asConfig))];
}

function typedValues({ annotations, ...dashboard }) {
  const values = [["Schema.Dashboard", { ...dashboard, panels: [] }], ["Annotation[]", annotations.list ?? []]];
  for (const panel of dashboard.panels) {
    values.push(["Schema.Panel", panel]);
    const name = PANELS[panel.type];
    if (!name) continue;
    values.push([`${name}.Options`, panel.options ?? {}]);
    for (const { custom, ...standard } of fieldConfigs(panel)) {
      values.push(["Schema.FieldConfig", standard]);
      if (custom) values.push([name === "Table" ? "Schema.TableFieldOptions" : `${name}.FieldConfig`, custom]);
    }
  }
  return values;
}

function typeErrors(dashboards) {
  const sources = new Map(
    dashboards.map((dashboard, i) => [
      path.join(__dirname, `dashboard${i}.ts`),
      PRELUDE + typedValues(dashboard).map(([type, value]) => `is<${type}>(${JSON.stringify(value)});`).join("\n"),
    ]),
  );
  const options = { strict: true, skipLibCheck: true, types: [], module: ts.ModuleKind.Preserve, target: ts.ScriptTarget.ES2022 };
  const host = ts.createCompilerHost(options);
  const { readFile } = host;
  host.readFile = (name) => sources.get(name) ?? readFile(name);
  const program = ts.createProgram([...sources.keys()], options, host);
  return [...sources.keys()].map((name) =>
    ts.getPreEmitDiagnostics(program, program.getSourceFile(name)).map((error) => ts.flattenDiagnosticMessageText(error.messageText, " ")),
  );
}

function unknownIds(panel) {
  const ids = (kind, used, known) => used.filter((id) => id !== undefined && !known.includes(id)).map((id) => `unknown ${kind}: ${id}`);
  return [
    ...ids("panel", [panel.type], Object.keys(PANELS)),
    ...ids("unit", [...fieldConfigs(panel), panel.options?.yAxis].map((config) => config?.unit), UNITS),
    ...ids("reducer", panel.options?.reduceOptions?.calcs ?? [], Object.values(grafana.ReducerID)),
    ...ids("transformation", (panel.transformations ?? []).map(({ id }) => id), Object.values(grafana.DataTransformerID)),
    ...ids("matcher", panel.fieldConfig.overrides.map(({ matcher }) => matcher.id), Object.values(grafana.FieldMatcherID)),
  ];
}

const dashboards = JSON.parse(fs.readFileSync(0, "utf8"));
console.log(JSON.stringify(typeErrors(dashboards).map((errors, i) => [...errors, ...dashboards[i].panels.flatMap(unknownIds)])));
