// The sections that /v1/status fills.
import { h } from "../core/dom.js";
import { bytes, count, dotted, whole } from "../core/format.js";
import { cancelTenantButton } from "./jobs.js";
import { badge, card, gauge, sum, table } from "./parts.js";

/** @param {{name: string}} item */
const nameOf = ({ name }) => name;

/** @param {Fleet} fleet */
export function tiles({ workers, queues }) {
  const slots = sum(workers, (worker) => worker.slots);
  const figures = {
    Workers: whole(workers.length),
    "Slots in use": `${whole(sum(workers, ({ running }) => running))} of ${whole(slots)}`,
    Parked: whole(sum(workers, ({ parked }) => parked)),
    Waiting: whole(sum(queues, ({ queued }) => queued)),
  };
  /** @param {string[]} entry */
  const tile = ([name, figure]) => h("div", { class: "card" }, h("dt", {}, name), h("dd", {}, figure));
  return h("dl", { class: "tiles" }, ...Object.entries(figures).map(tile));
}

/** Those that wait come first. @param {Fleet} fleet */
export function tenantsCard({ tenants }) {
  const sorted = tenants.toSorted(
    (a, b) => Math.sign(b.queued) - Math.sign(a.queued) || b.running - a.running || a.name.localeCompare(b.name),
  );
  return card(
    "tenants",
    "Tenants",
    table(
      sorted,
      nameOf,
      {
        Tenant: nameOf,
        "Share of recent tokens": ({ name, share }) =>
          gauge(`Share of ${name}`, share, 1, `${Math.round(100 * share)}%`),
        "#Running": ({ running }) => whole(running),
        "#Waiting": ({ queued }) => whole(queued),
        "#Action": ({ name, running, queued }) => cancelTenantButton(name, running + queued),
      },
      "Nobody has asked lately.",
    ),
  );
}

/** @param {Fleet} fleet */
export const modelsCard = ({ models, workers }) =>
  card(
    "models",
    "Models",
    table(
      models,
      nameOf,
      {
        Model: nameOf,
        State: ({ state }) => badge(state),
        "#Workers": ({ name }) => whole(workers.filter(({ model }) => model === name).length),
      },
      "No model is served.",
    ),
  );

/** @param {Fleet} fleet */
export function queuesCard({ queues }) {
  const busy = queues.filter(({ queued, running, parked }) => queued + running + parked);
  return card(
    "queues",
    "Queues",
    table(
      busy,
      ({ model, priority }) => `${priority}/${model}`,
      {
        Model: ({ model }) => model,
        Class: ({ priority }) => badge(priority),
        "#Running": ({ running }) => whole(running),
        "#Parked": ({ parked }) => whole(parked),
        "#Waiting": ({ queued }) => whole(queued),
      },
      "All are empty.",
    ),
  );
}

/** @param {Fleet} fleet */
export const workersCard = ({ workers }) =>
  card(
    "workers",
    "Workers",
    table(
      workers,
      nameOf,
      {
        Worker: nameOf,
        Model: ({ model }) => model,
        State: (worker) =>
          badge(worker.draining ? "draining" : worker.running ? "running" : worker.helping ? "helping" : "idle"),
        Slots: ({ name, slots, running, parked }) =>
          gauge(`Slots of ${name}`, running, slots, dotted(`${running} of ${slots}`, parked && `${parked} parked`)),
        "#Context": (worker) => whole(worker.context_limit),
      },
      "None is running.",
    ),
  );

/** @param {Fleet} fleet */
export function storeCard({ workers }) {
  const stores = workers.flatMap(({ name, store }) => (store ? { ...store, name } : []));
  return card(
    "store",
    "Prompt store",
    table(
      stores,
      nameOf,
      {
        Worker: nameOf,
        Kind: ({ kind }) => kind,
        State: ({ fault }) => (fault ? h("span", { class: "error" }, fault) : badge("ready")),
        Size: ({ name, used_bytes: used, size_bytes: size }) =>
          gauge(`Store of ${name}`, used, size, `${bytes(used)} of ${bytes(size)}`),
        "#Read from it": (store) => count(store.hit_tokens, "token"),
      },
      "No worker has one.",
    ),
  );
}
