// How the loading of the rules went: its error, its warnings and its source.

import { fill, find } from "./dom.js";
import { duration, plural, someOf } from "./format.js";
import { showTexts } from "./list.js";

/** @param {State} state */
export function showLoad({ load, held_back, now_ms }) {
  const age = load.loaded_ms === null ? null : duration(now_ms - load.loaded_ms);
  const version = age ? `generation ${load.generation} · digest ${load.digest} · loaded ${age} ago` : "not loaded";
  const shown = load.warning_count > load.warnings.length ? `; the first ${load.warnings.length} are listed` : "";
  find("#load-error").hidden = load.error === null;
  find("#load-warnings").hidden = load.warning_count === 0;
  fill(document, {
    "#load-error-title": held_back?.files.length ? "Some rules failed to load" : "The rules failed to load",
    "#load-error-text": load.error,
    "#warning-count": `${plural(load.warning_count, "warning")} about the rules${shown}`,
    "#load-source": `${load.source} · ${version}`,
  });
  showTexts(find("#warnings"), load.warnings);
  showTexts(find("#load-error-effect"), effectsOfError(load, held_back));
}

/**
 * @param {Load} load
 * @param {?HeldBack} held
 */
function effectsOfError(load, held) {
  if (load.loaded_ms === null) return ["No rules have loaded yet."];
  if (!held?.files.length) return ["The last rules that loaded stay in force."];
  const lines = [`Held back: ${someOf(held.files)}. The other files loaded.`];
  if (held.without_rules.length > 0) lines.push(`No rules are in force for ${someOf(held.without_rules)}.`);
  if (held.with_old_rules.length > 0) {
    lines.push(`The last rules that loaded stay in force for ${someOf(held.with_old_rules)}.`);
  }
  return lines;
}
