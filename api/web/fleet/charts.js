// Charts in SVG, drawn at the size that they are shown at, so that their text keeps its size.
import { h } from "../core/dom.js";
import { short } from "../core/format.js";
import { sum } from "./parts.js";

const HEIGHT = 150;
const TOP = 10;
const BOTTOM = HEIGHT - 22;
const LEFT = 42;

/** `ticks` name the two ends. @typedef {{label: string, width: number, ticks: string[]}} Chart */
/** To pixels. @typedef {(value: number) => number} Scale */

/** A round number whose half is round too. @param {number} most */
function ceiling(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(1, most)));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= most) ?? 10);
}

/** `x` takes a fraction of the width. @type {(chart: Chart, most: number, draw: (x: Scale, y: Scale) => View[]) => View} */
function frame({ label, width, ticks }, most, draw) {
  const top = ceiling(most);
  /** @type {Scale} */
  const x = (fraction) => LEFT + fraction * Math.max(1, width - LEFT);
  /** @type {Scale} */
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  return h(
    "svg",
    { class: "chart", role: "img", "aria-label": label, width: "100%", height: HEIGHT },
    ...[0, top / 2, top].flatMap((value) => [
      h("line", { x1: x(0), x2: x(1), y1: y(value), y2: y(value) }),
      h("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    ]),
    ...ticks.map((tick, at) => h("text", { x: x(at), y: HEIGHT - 4, "text-anchor": at ? "end" : "start" }, tick)),
    ...draw(x, y),
  );
}

/** Each point is a fraction of the width, and a value. @type {(chart: Chart, points: number[][], series: number) => View} */
export const areaChart = (chart, points, series) =>
  frame(chart, Math.max(0, ...points.map(([, value]) => value)), (x, y) => {
    if (!points.length) return [];
    const line = points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ");
    const area = `${x(points[0][0])},${y(0)} ${line} ${x(1)},${y(0)}`;
    return [h("g", { class: `series-${series}` }, h("polygon", { points: area }), h("polyline", { points: line }))];
  });

/** Each bar has a part for each series. @type {(chart: Chart, bars: {value: number, title: string}[][]) => View} */
export function barChart(chart, bars) {
  const heights = bars.map((parts) => sum(parts, ({ value }) => value));
  return frame(chart, Math.max(0, ...heights), (x, y) =>
    bars.flatMap((parts, at) => {
      const [left, right] = [0.15, 0.85].map((edge) => x((at + edge) / bars.length));
      let top = 0;
      return parts.flatMap(({ value, title }, series) => {
        top += value;
        const place = { x: left, width: right - left, y: y(top), height: y(0) - y(value) };
        return value ? [h("rect", { ...place, class: `series-${series}` }, h("title", {}, title))] : [];
      });
    }),
  );
}

/** @param {string[]} names */
export const legend = (names) =>
  h("ul", { class: "legend" }, ...names.map((name, at) => h("li", { class: `series-${at}` }, h("span", {}, name))));
