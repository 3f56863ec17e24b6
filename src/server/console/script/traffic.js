// The large chart, of all traffic or of one rule.

import { fill, find } from "./dom.js";
import { compact } from "./format.js";
import { showHeaviest } from "./heaviest.js";
import { ALL_TRAFFIC, HISTORY_MS, drawRates, ruleKey, showRates } from "./rates.js";
import { changeView, currentView } from "./view.js";

/** @type {?State} */
let latest = null;

/** @param {State} state */
export function showTraffic(state) {
  latest = state;
  const { charted } = currentView();
  const key = charted ? ruleKey(charted) : ALL_TRAFFIC;
  const listed = !charted || state.rules.some((rule) => ruleKey(rule) === key);
  const top = drawRates(find("#chart"), key, state.now_ms, HISTORY_MS);
  fill(document, {
    "#chart-title": charted ? `${charted.domain} › ${charted.path}` : "All traffic",
    "#chart-note": listed ? "Calls a second" : "Not charted while it is out of the list below",
    "#y-top": compact.format(top),
    "#y-middle": compact.format(top / 2),
  });
  find("#chart-all").hidden = !charted;
  showRates(find(".rates"), key, state.now_ms, " in all");
}

/** @param {?Rule} rule The rule to chart, or null for all traffic. */
export function chart(rule) {
  changeView({ charted: rule });
  if (latest) showTraffic(latest);
  showHeaviest();
}

find("#chart-all").addEventListener("click", () => {
  for (const radio of find("#rules").querySelectorAll("input")) radio.checked = false;
  find("#chart-title").focus();
  chart(null);
});
