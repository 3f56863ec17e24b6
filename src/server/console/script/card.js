// The answer to a lookup: what the client may do now, why, and until when.

import { fill, find, setStatus } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { showLimit } from "./limit.js";
import { keyed, showFlags, showTexts, sync } from "./list.js";
import { showStory } from "./story.js";
import { headline, reasons } from "./verdict.js";

/** @param {Lookup} lookup */
export function showCard(lookup) {
  const { explanation, limits, now_ms } = lookup;
  const verdict = find("#verdict");
  const [text, tone] = headline(lookup);
  setStatus(find(".status", verdict), text, tone);
  verdict.dataset.tone = tone;
  fill(verdict, { ".descriptor": lookup.client });
  showFlags(verdict, explanation.flags);
  showTexts(find("#reasons"), reasons(lookup));
  find("#lookup-degraded").hidden = !lookup.degraded;

  showStory(lookup);
  sync(find("#usage"), "#usage-row", keyed(limits, (limit) => limit.name), (row, limit) => showLimit(row, limit, now_ms));
  showExplanation(find("#lookup-answer"), explanation);
  showTexts(find("#lookup-rule .limits"), explanation.limits);
  find("#lookup-rule").hidden = explanation.steps.length === 0 && explanation.limits.length === 0;
}
