// The store's health, and what happens to calls when it fails.

import { fill, find, setStatus } from "./dom.js";
import { compact, someOf, whole } from "./format.js";
import { keyed, sync } from "./list.js";

/** @param {Store} store */
export function showStore(store) {
  showHealth(store);
  fill(document, {
    "#store-error": store.error,
    "#store-kind": store.kind,
    "#store-policy": policies(store),
    "#store-degraded": whole.format(store.degraded),
    "#store-counters": `${whole.format(store.counters)} of ${compact.format(store.max_counters)}`,
  });
  find("#store-error").hidden = !store.error;
  find("#store-local").hidden = store.kind !== "memory";
  find("#store-fill").style.setProperty("--share", String(store.counters / Math.max(1, store.max_counters)));
  const primaries = keyed(store.primaries, (primary) => primary.address);
  sync(find("#primaries"), "#primary-row", primaries, (row, primary) => {
    fill(row, { ".address": primary.address, ".error": primary.error });
    setStatus(find(".status", row), primary.up ? "Up" : "Down", primary.up ? "good" : "bad");
  });
}

/** @param {Store} store */
function showHealth({ primaries, error }) {
  const health = find("#store-health");
  const down = primaries.filter((primary) => !primary.up).length;
  if (down > 0 && down < primaries.length) {
    setStatus(health, `${down} of ${primaries.length} primaries down`, "warn");
  } else if (down > 0 || error) {
    setStatus(health, "Failing", "bad");
  } else {
    setStatus(health, "Healthy", "good");
  }
}

/**
 * A line for each failure policy, such as "local for shop".
 * @param {Store} store
 */
function policies({ on_failure, other_policies }) {
  const lines = Object.entries(other_policies).map(([policy, domains]) => `${policy} for ${someOf(domains)}`);
  return lines.length === 0 ? on_failure : [...lines, `${on_failure} for other domains`].join("\n");
}
