// The ledger's tokens, by tenant and day.
import { call, explain } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, whole } from "../core/format.js";
import { barChart, legend } from "./charts.js";
import { card, quiet, sum, table } from "./parts.js";

const DAY_MS = 86_400_000;
const FRESH_MS = 10_000;
// As many as can be told apart by colour. The table has everyone.
const MOST_SERIES = 6;

/** @typedef {{since: string, until: string, data: Usage[]}} Ledger */
/** @type {Ledger | null} */
let ledger = null;
let trouble = "";
let days = 30;
let loaded = 0;

export const forgetUsage = () => ([ledger, loaded] = [null, 0]);

export async function loadUsage() {
  if (Date.now() - loaded < FRESH_MS) return;
  loaded = Date.now();
  try {
    [ledger, trouble] = [await call("GET", `v1/usage?by=day,tenant&since=${days}d`), ""];
  } catch (error) {
    [trouble, loaded] = [explain(error), 0];
  }
}

/** @param {Usage[]} rows */
const tokensOf = (rows) => sum(rows, (row) => row.prompt_tokens + row.completion_tokens);

/** @type {(of: (row: Usage) => number) => (tenant: [string, Usage[]]) => string} */
const total = (of) => (tenant) => whole(sum(tenant[1], of));

/** @type {(width: number, reload: () => unknown) => View} */
export function usageCard(width, reload) {
  /** @param {{target: HTMLSelectElement}} event */
  function onchange({ target }) {
    [days, loaded] = [Number(target.value), 0];
    reload();
  }
  const periods = [7, 30, 90].map((value) => h("option", { value, selected: value === days }, `Last ${value} days`));
  return card(
    "usage",
    "Tokens by tenant and day",
    h("select", { class: "figure", "aria-label": "Period", onchange }, ...periods),
    trouble && h("p", { class: "error" }, trouble),
    ...(ledger?.data.length ? usageViews(ledger, width) : [ledger && quiet("Nothing was used in this period.")]),
  );
}

/** @type {(ledger: Ledger, width: number) => View[]} */
function usageViews({ since, until, data }, width) {
  const tenants = [...Map.groupBy(data, (row) => row.tenant)].sort(([, a], [, b]) => tokensOf(b) - tokensOf(a));
  const others = tenants.length > MOST_SERIES ? tenants.slice(MOST_SERIES - 1) : [];
  const series = tenants.slice(0, tenants.length - others.length);
  if (others.length) series.push([count(others.length, "other"), others.flatMap(([, rows]) => rows)]);
  const bars = [];
  for (let time = Date.parse(since); time <= Date.parse(until); time += DAY_MS) {
    const day = new Date(time).toISOString().slice(0, 10);
    bars.push(
      series.map(([name, rows]) => {
        const value = tokensOf(rows.filter((row) => row.day === day));
        return { value, title: `${name}, ${day}: ${count(value, "token")}` };
      }),
    );
  }
  return [
    barChart({ label: "Tokens by tenant and day", width, ticks: [since, `${until} (UTC)`] }, bars),
    legend(series.map(([name]) => name)),
    table(
      tenants,
      ([name]) => name,
      {
        Tenant: ([name]) => name,
        "#Requests": total((row) => row.requests),
        "#Prompt tokens": total((row) => row.prompt_tokens),
        "#Of them cached": total((row) => row.cached_tokens),
        "#Written tokens": total((row) => row.completion_tokens),
      },
      "",
    ),
  ];
}
