// The list of the rules in force.

import { fill, find, findInput } from "./dom.js";
import { plural, spellOutHidden } from "./format.js";
import { hasSelection, hold, keyed, showFlags, sync } from "./list.js";
import { drawRates, ruleKey, showRates } from "./rates.js";
import { chart } from "./traffic.js";
import { currentView } from "./view.js";

const TREND_MS = 60_000;

/** The filter and the generation of the rules that the list shows. */
let listed = { filter: "", generation: 0 };

/**
 * @param {State} state
 * @param {string} filter The filter that the server was asked with.
 */
export function showRules({ rules, rule_count, now_ms, load }, filter) {
  const list = find("#rules");
  const held = hold(list, listed.filter !== filter || listed.generation !== load.generation);
  listed = { filter, generation: load.generation };
  const count = plural(rule_count, filter ? "matching rule" : "rule");
  fill(document, {
    "#rule-count": rule_count > rules.length ? `Busiest ${rules.length} of ${count}` : count,
    "#rules-empty": whyEmpty(load, filter),
  });
  sync(list, "#rule-row", keyed(rules, ruleKey), (row, rule) => showRule(row, rule, now_ms), held);
  find("#rules-empty").hidden = list.childElementCount > 0;
}

/**
 * @param {Load} load
 * @param {string} filter
 */
function whyEmpty(load, filter) {
  if (load.loaded_ms === null) return `No rules have loaded yet from ${load.source}.`;
  if (filter) return "No rule matches this filter.";
  return `There are no rules in ${load.source}. --rules names a file or folder.`;
}

/**
 * @param {HTMLElement} row
 * @param {Rule} rule
 * @param {number} now
 */
function showRule(row, rule, now) {
  const key = ruleKey(rule);
  fill(row, { ".domain": rule.domain, ".path": rule.path, ".limits": rule.limits.join("\n"), ".origin": rule.origin });
  showFlags(row, rule.flags);
  showRates(row, key, now, "");
  drawRates(find("svg", row), key, now, TREND_MS);

  const { charted } = currentView();
  const radio = findInput("input", row);
  radio.setAttribute("aria-label", spellOutHidden(`Chart ${rule.domain} ${rule.path}`));
  radio.checked = charted !== null && key === ruleKey(charted);
  radio.onchange = () => chart(rule);
  row.onclick = (event) => {
    if (event.target !== radio && !hasSelection(row)) radio.click();
  };
}
