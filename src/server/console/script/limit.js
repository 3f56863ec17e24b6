// One limit on a client's card: its size, credit and overage, where each came from, and what will change.

import { fill, find } from "./dom.js";
import { deadline, duration, fromNow, whole } from "./format.js";
import { keyed, showFlags, sync } from "./list.js";

/** @typedef {[label: string, text: string]} Term */

/** @type {Record<number, string>} */
const UNITS_BY_SECONDS = {
  1: "second",
  60: "minute",
  3600: "hour",
  86_400: "day",
  604_800: "week",
  2_592_000: "month",
  31_536_000: "year",
};
const SOURCES = {
  rule: "from the rule",
  plan: "from the plan",
  client: "from the client’s record",
  grant: "with grants",
  request: "from the request",
};

/**
 * @param {HTMLElement} row
 * @param {Limit} limit
 * @param {number} now
 */
export function showLimit(row, limit, now) {
  fill(row, { ".path": limit.name, ".size": sizeOf(limit, limit), ".amount": amount(limit), ".reset": reset(limit) });
  showFlags(row, limit.shadow ? ["shadow"] : []);
  row.className = "allowed";
  if (limit.has_room === false) row.className = limit.shadow ? "shadowed" : "refused";
  find(".bar", row).hidden = limit.unlimited || limit.algorithm === "pool";
  row.style.setProperty("--share", String(limit.locked ? 1 : Math.min(1, limit.used / Math.max(1, limit.size))));

  const terms = [...sizeTerms(limit, now), ...extraTerms(limit, now)];
  sync(find(".terms", row), "#term-row", keyed(terms, ([label]) => label), (term, [dt, dd]) => fill(term, { dt, dd }));
}

/**
 * @param {Limit} limit
 * @param {Sizes} sizes The limit's own, or those that it will have.
 */
function sizeOf(limit, { size, requests_per_window, unlimited, weight }) {
  if (limit.algorithm === "pool") return `Weight ${whole.format(weight)}`;
  if (unlimited) return "Unlimited";
  if (limit.algorithm === "in_flight") return `${whole.format(size)} at once`;
  return rate(limit, requests_per_window, size);
}

/**
 * @param {Limit} limit
 * @param {number} hits
 * @param {number} burst
 */
function rate({ window_seconds }, hits, burst) {
  const window = UNITS_BY_SECONDS[window_seconds] ?? duration(window_seconds * 1000);
  return `${whole.format(hits)} per ${window}${burst === hits ? "" : `, burst ${whole.format(burst)}`}`;
}

/** @param {Limit} limit */
function amount({ algorithm, used, remaining, locked, unlimited, unlimited_overage }) {
  if (locked) return "Locked out";
  if (algorithm === "pool") return `${whole.format(used)} used recently`;
  if (unlimited || unlimited_overage) return `${whole.format(used)} used`;
  return `${whole.format(used)} used, ${whole.format(remaining)} left`;
}

/** @param {Limit} limit */
function reset({ algorithm, used, size, reset_ms, locked }) {
  if (locked) return `ends ${fromNow(reset_ms)}`;
  if (used === 0 || algorithm === "pool" || algorithm === "in_flight") return null;
  if (algorithm === "fixed_window") return `resets ${fromNow(reset_ms)}`;
  return `${used > size ? "has room" : "full"} again ${fromNow(reset_ms)}`;
}

/**
 * Where the size came from, and each size that will follow it.
 * @param {Limit} limit
 * @param {number} now
 * @returns {Term[]}
 */
function sizeTerms(limit, now) {
  /** @type {Term[]} */
  const terms = [[limit.algorithm === "pool" ? "Weight" : "Size", origin(limit)]];
  const endings = [
    { label: "Boost", later: limit.after_size_until },
    { label: "Grant", later: limit.after_grants },
  ].sort((one, other) => (one.later?.from_ms ?? 0) - (other.later?.from_ms ?? 0));
  for (const { label, later } of endings) {
    if (!later) continue;
    const returning = `${sizeOf(limit, later)} ${SOURCES[later.size_source]}`;
    terms.push([label, `ends ${deadline(later.from_ms, now)}, then ${returning}`]);
  }
  return terms;
}

/** @param {Limit} limit */
function origin({ size, size_source, after_grants, after_size_until }) {
  // Once a boost has ended too, the size after the grants no longer tells how much they add.
  if (!after_grants || (after_size_until && after_size_until.from_ms <= after_grants.from_ms)) return SOURCES[size_source];
  if (after_grants.size_source === "grant") return SOURCES.grant;
  const granted = whole.format(size - after_grants.size);
  return `${whole.format(after_grants.size)} ${SOURCES[after_grants.size_source]}, and ${granted} granted`;
}

/**
 * @param {Limit} limit
 * @param {number} now
 */
function extraTerms(limit, now) {
  const { credit, hit_cost = 1, after_overage_until: later } = limit;
  /** @type {Term[]} */
  const terms = [];
  if (limit.algorithm === "pool") terms.push(["Pool", `${rate(limit, limit.requests_per_window, limit.size)}, shared`]);
  if (credit !== 0) terms.push(["Credit", `${whole.format(credit)}, which does not expire`]);
  if (limit.overage > 0 || limit.unlimited_overage || later) {
    const ending = later ? ` until ${deadline(later.from_ms, now)}, then ${overageOf(later)}` : "";
    terms.push(["Overage", `${overageOf(limit)} ${SOURCES[limit.overage_source]}${ending}`]);
  }
  if (hit_cost !== 1) terms.push(["Cost", `${whole.format(hit_cost)} for each hit`]);
  return terms;
}

/** @param {Sizes} sizes */
function overageOf({ overage, unlimited_overage }) {
  if (unlimited_overage) return "unlimited";
  return overage === 0 ? "none" : whole.format(overage);
}
