// The live console: polls api/state, turns its cumulative counts into rates and patches the page in place.
// Text from the server reaches the page only through setText, never as markup.

/**
 * @typedef {{allowed: number, refused: number, shadowed: number, failed?: number}} Counts
 * @typedef {Counts & {id: number, domain: string, path: string, origin: string, limits: string[],
 *   flags: string[]}} Rule
 * @typedef {{entry: string, rule: ?string, by: ?string, origin: ?string}} Step
 * @typedef {{domain: string, descriptor: string, steps: Step[], matched: boolean, limits: string[], flags: string[],
 *   cause: ?string}} Explanation
 * @typedef {{domain: string, descriptor: string, rule: string, shadow: boolean, calls: number}} Client
 * @typedef {{source: string, generation: number, loaded_ms: ?number, error: ?string, warnings: string[]}} Load
 * @typedef {{kind: string, on_failure: string, counters: number, max_counters: number, error: ?string,
 *   degraded: number, primaries: {address: string, up: boolean, error: ?string}[]}} Store
 * @typedef {{version: string, now_ms: number, started_ms: number, draining: boolean, shadow_mode: boolean, load: Load,
 *   store: Store, totals: Counts, rule_count: number, rules: Rule[], refused_clients: Client[],
 *   misses: {seen_ms: number, explanation: Explanation}[]}} State
 * @typedef {Counts & {from: number, to: number}} Sample Calls a second between two readings.
 * @typedef {{epoch: string, at: number, counts: Counts, samples: Sample[]}} Track The last reading, and the history.
 */

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
const CHART_MS = 120_000;
const TREND_MS = 60_000;
const SERIES = /** @type {const} */ (["allowed", "refused", "shadowed"]);
const COUNTS = /** @type {const} */ ([...SERIES, "failed"]);
const OVERALL = { key: "", title: "All traffic" };

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {Map<string, Track>} */
const tracks = new Map();
/** @type {WeakMap<Element, string>} */
const rowKeys = new WeakMap();
/** @type {?{state: State, rules: Map<string, Rule>, filter: string, received: Date}} */
let latest = null;
/** @type {?Range} Kept from selectionchange, because asking the Selection itself forces a layout each time. */
let selected = null;
let charted = OVERALL;
let tries = 0;
let polls = 0;
let timer = 0;

/** @param {number} n */
const figure = (n) => (n >= 100 && n < 10_000 ? whole.format(n) : compact.format(Math.round(n * 10) / 10));

/** @param {number} n @param {string} noun */
const plural = (n, noun) => `${whole.format(n)} ${noun}${n === 1 ? "" : "s"}`;

/** @param {number} ms */
function duration(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} days`;
}

/** Spells out control and bidi characters, which would reorder a value or hide why it missed. @param {string} text */
const visible = (text) =>
  text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** @param {string} selector @param {ParentNode} [root] */
function find(selector, root = document) {
  const element = root.querySelector(selector);
  if (!element) throw new Error(`The page has no ${selector}`);
  return /** @type {HTMLElement} */ (element);
}

/** @param {string} selector @param {ParentNode} [root] */
const input = (selector, root) => /** @type {HTMLInputElement} */ (find(selector, root));

/** @param {string} template */
function create(template) {
  const { content } = /** @type {HTMLTemplateElement} */ (find(template));
  return /** @type {HTMLElement} */ (document.importNode(find("*", content), true));
}

/** @param {Node} node */
const hasSelection = (node) => selected !== null && !selected.collapsed && selected.intersectsNode(node);

/** Leaves selected text as it is; the first poll after the selection ends catches up.
 * @param {HTMLElement} element @param {?string} text */
function setText(element, text) {
  const shown = visible(text ?? "");
  if (element.textContent === shown || (element.firstChild && hasSelection(element))) return;
  element.textContent = shown;
  if (element.classList.contains("value")) element.title = shown.length > 40 ? shown : "";
}

/** @param {ParentNode} root @param {Record<string, ?string>} texts By selector. */
function fill(root, texts) {
  for (const [selector, text] of Object.entries(texts)) setText(find(selector, root), text);
}

/** @param {HTMLElement} element @param {string} text @param {string} tone */
function setStatus(element, text, tone) {
  setText(element, text);
  element.dataset.tone = tone;
}

/** Keys items by name, telling apart any that share one.
 * @template T @param {T[]} items @param {(item: T) => unknown} [name] @returns {Map<string, T>} */
function keyed(items, name = (item) => item) {
  const map = new Map();
  for (const item of items) {
    let key = JSON.stringify(name(item));
    while (map.has(key)) key += "+";
    map.set(key, item);
  }
  return map;
}

/** Gives `list` one row for each item, reusing rows by key. While `held`, rows update but stay put.
 * @template T @param {HTMLElement} list @param {string} template @param {Map<string, T>} items
 * @param {(row: HTMLElement, item: T, key: string) => void} update */
function sync(list, template, items, update, held = list.childElementCount > 0 && hasSelection(list)) {
  /** @type {Map<string, HTMLElement>} */
  const rows = new Map();
  for (const row of Array.from(list.children)) {
    const key = rowKeys.get(row) ?? "";
    if (items.has(key)) rows.set(key, /** @type {HTMLElement} */ (row));
    else if (!held) row.remove();
  }
  let next = list.firstElementChild;
  for (const [key, item] of items) {
    const row = rows.get(key) ?? (held ? null : create(template));
    if (!row) continue;
    rowKeys.set(row, key);
    update(row, item, key);
    if (held) continue;
    // Moving the focused row would blur it, so the others move around it.
    if (row === next || row.contains(document.activeElement)) next = row.nextElementSibling;
    else list.insertBefore(row, next);
  }
}

/** Holds a list still while someone points at it, selects in it or walks it by keyboard.
 * @param {HTMLElement} list @param {boolean} [release] */
function hold(list, release = false) {
  const pointed = list.matches(":hover") && !matchMedia("(pointer: coarse)").matches;
  const inUse = pointed || hasSelection(list) || list.querySelector(":focus-visible") !== null;
  return list.toggleAttribute("data-held", inUse && !release && list.childElementCount > 0);
}

/** Adds a reading. Counts restart with each `epoch`, so no rate spans two, nor a pause in polling.
 * @param {string} key @param {Counts} counts @param {string} epoch @param {number} at */
function record(key, counts, epoch, at) {
  const last = tracks.get(key);
  const samples = last?.samples.filter((sample) => sample.from >= at - CHART_MS && sample.to <= at) ?? [];
  if (last?.epoch === epoch && at >= last.at && at - last.at <= POLL_MS + TIMEOUT_MS) {
    // Typing in the filter polls early, and so short an interval would chart as noise.
    if (at - last.at < POLL_MS / 2) return;
    const sample = { from: last.at, to: at, allowed: 0, refused: 0, shadowed: 0, failed: 0 };
    for (const name of COUNTS) {
      sample[name] = (Math.max(0, (counts[name] ?? 0) - (last.counts[name] ?? 0)) * 1000) / (at - last.at);
    }
    samples.push(sample);
  }
  tracks.set(key, { epoch, at, counts, samples });
}

/** The least round number that holds `peak` and has a round half. @param {number} peak */
function ceiling(peak) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= peak) ?? 10);
}

/** Draws the last `span` ms in a 1000 by 100 view box, leaving gaps unjoined. Returns the top of the scale.
 * @param {Element} svg @param {string} key @param {number} now @param {number} span */
function draw(svg, key, now, span) {
  const samples = tracks.get(key)?.samples.filter((sample) => sample.from >= now - span) ?? [];
  const top = ceiling(Math.max(0, ...samples.map((s) => Math.max(s.allowed, s.refused, s.shadowed))));
  /** @param {number} time */
  const x = (time) => (1000 - ((now - time) / span) * 1000).toFixed(1);
  for (const name of SERIES) {
    let line = "";
    let area = "";
    // A series that stays at zero is left out, so that it does not cover the others.
    for (const [i, sample] of samples.some((s) => s[name] > 0) ? samples.entries() : []) {
      const y = (100 - (sample[name] / top) * 100).toFixed(1);
      if (samples[i - 1]?.to !== sample.from) {
        line += `M${x(sample.from)} ${y}`;
        area += `M${x(sample.from)} 100V${y}`;
      }
      line += `L${x(sample.to)} ${y}`;
      area += `L${x(sample.to)} ${y}${samples[i + 1]?.from === sample.to ? "" : "V100Z"}`;
    }
    find(`.${name}`, svg).setAttribute("d", line);
    if (name === "allowed") find(".area", svg).setAttribute("d", area);
  }
  return top;
}

/** @param {Element} root @param {string} key @param {number} now @param {string} suffix Follows each total. */
function showRates(root, key, now, suffix) {
  const track = tracks.get(key);
  const sample = track?.samples.filter((s) => now - s.to < POLL_MS * 1.5).at(-1);
  for (const name of COUNTS) {
    const cell = root.querySelector(`.${name}:not(path)`);
    if (!cell) continue;
    const total = track?.counts[name];
    const rate = total === undefined ? undefined : sample?.[name];
    fill(cell, {
      ".rate": rate === undefined ? "–" : `${figure(rate)}/s`,
      ".total": total === undefined ? "" : figure(total) + suffix,
    });
    find(".rate", cell).toggleAttribute("data-idle", !rate);
  }
}

function showChart() {
  if (!latest) return;
  const { key, title } = charted;
  const top = draw(find("#chart"), key, latest.state.now_ms, CHART_MS);
  const listed = key === OVERALL.key || latest.rules.has(key);
  fill(document, {
    "#chart-title": title,
    "#chart-note": listed ? "Calls a second" : "Not charted while it is out of the list below",
    "#y-top": compact.format(top),
    "#y-middle": compact.format(top / 2),
  });
  find("#chart-all").hidden = key === OVERALL.key;
  showRates(find(".rates"), key, latest.state.now_ms, " in all");
}

/** @param {HTMLElement} root @param {string[]} flags */
const showFlags = (root, flags) => sync(find(".flags", root), "#flag", keyed(flags), (tag, f) => setStatus(tag, f, f));

/** @param {State} state */
function showLoad({ load, now_ms }) {
  const age = load.loaded_ms === null ? null : duration(now_ms - load.loaded_ms);
  find("#load-error").hidden = load.error === null;
  find("#load-warnings").hidden = load.warnings.length === 0;
  const effect = age ? "The last rules that loaded stay in force." : "No rules have loaded yet.";
  fill(document, {
    "#load-error-effect": load.error && effect,
    "#load-error-text": load.error,
    "#warning-count": `${plural(load.warnings.length, "warning")} about the rules`,
    "#load-source": `${load.source} · ${age ? `generation ${load.generation} · loaded ${age} ago` : "not loaded"}`,
  });
  sync(find("#warnings"), "#text-row", keyed(load.warnings), setText);
}

/** @param {Store} store */
function showStore(store) {
  const down = store.primaries.filter((primary) => !primary.up).length;
  if (down > 0 && down < store.primaries.length) {
    setStatus(find("#store-health"), `${down} of ${store.primaries.length} primaries down`, "warn");
  } else if (down > 0 || store.error) setStatus(find("#store-health"), "Failing", "bad");
  else setStatus(find("#store-health"), "Healthy", "good");
  fill(document, {
    "#store-error": store.error,
    "#store-kind": store.kind,
    "#store-policy": store.on_failure,
    "#store-degraded": whole.format(store.degraded),
    "#store-counters": `${whole.format(store.counters)} of ${compact.format(store.max_counters)}`,
  });
  find("#store-error").hidden = !store.error;
  find("#store-local").hidden = store.kind !== "memory";
  find("#store-fill").style.setProperty("--share", String(store.counters / Math.max(1, store.max_counters)));
  sync(find("#primaries"), "#primary-row", keyed(store.primaries, (p) => p.address), (row, primary) => {
    fill(row, { ".address": primary.address, ".error": primary.error });
    setStatus(find(".status", row), primary.up ? "Up" : "Down", primary.up ? "good" : "bad");
  });
}

/** @param {State} state @param {Map<string, Rule>} rules @param {string} filter @param {boolean} changed */
function showRules({ rule_count, now_ms }, rules, filter, changed) {
  const list = find("#rules");
  const count = plural(rule_count, filter ? "matching rule" : "rule");
  fill(document, {
    "#rule-count": rule_count > rules.size ? `Busiest ${rules.size} of ${count}` : count,
    "#rules-empty": filter ? "No rule matches this filter." : "No rules are in force. Give --rules a file or folder.",
  });
  sync(list, "#rule-row", rules, (row, rule, key) => {
    const limits = rule.limits.join("\n") || (rule.flags.includes("deny") ? "always refused" : "no limit");
    fill(row, { ".domain": rule.domain, ".path": rule.path, ".limits": limits, ".origin": rule.origin });
    showFlags(row, rule.flags);
    showRates(row, key, now_ms, "");
    draw(find("svg", row), key, now_ms, TREND_MS);
    const radio = input("input", row);
    radio.setAttribute("aria-label", visible(`Chart ${rule.domain} ${rule.path}`));
    radio.checked = key === charted.key;
    radio.onchange = () => {
      charted = { key, title: `${rule.domain} › ${rule.path}` };
      showChart();
    };
    row.onclick = (event) => {
      if (event.target !== radio && !hasSelection(row)) radio.click();
    };
  }, hold(list, changed));
  find("#rules-empty").hidden = list.childElementCount > 0;
  sync(find("#domains"), "#option", keyed([...new Set([...rules.values()].map((r) => r.domain))].sort()), setText);
}

/** @param {Client[]} clients */
function showRefused(clients) {
  const list = find("#refused");
  const most = Math.max(1, ...clients.map((client) => client.calls));
  sync(list, "#client-row", keyed(clients, (c) => [c.domain, c.descriptor, c.rule, c.shadow]), (row, client) => {
    const { domain, descriptor, rule, shadow, calls } = client;
    fill(row, { ".descriptor": descriptor, ".calls": figure(calls), ".domain": domain, ".path": `rule ${rule}` });
    showFlags(row, shadow ? ["shadow"] : []);
    row.className = shadow ? "shadowed" : "refused";
    row.style.setProperty("--share", String(calls / most));
  }, hold(list));
  find("#refused-empty").hidden = list.childElementCount > 0;
}

/** @param {HTMLElement} root @param {Explanation} explanation */
function showExplanation(root, { domain, descriptor, cause, steps }) {
  fill(root, { ".domain": domain, ".descriptor": descriptor, ".cause": cause });
  sync(find(".steps", root), "#step-row", keyed(steps), (row, { entry, rule, by, origin }) => {
    const link = rule ? "matched" : "matched nothing";
    fill(row, { ".entry": entry, ".link": link, ".path": rule, ".by": by && `(${by})`, ".origin": origin });
  });
}

/** @param {State} state */
function showMisses({ misses, now_ms }) {
  const list = find("#misses");
  sync(list, "#miss-row", keyed(misses, (m) => [m.explanation.domain, m.explanation.descriptor]), (row, miss) => {
    showExplanation(row, miss.explanation);
    fill(row, { ".age": `${duration(now_ms - miss.seen_ms)} ago` });
    const button = find("button", row);
    button.setAttribute("aria-label", visible(`Try ${miss.explanation.descriptor}`));
    button.onclick = () => {
      input("#try-domain").value = miss.explanation.domain;
      input("#try-descriptor").value = miss.explanation.descriptor;
      find("#try-descriptor").focus();
      void explain(miss.explanation.domain, miss.explanation.descriptor);
    };
  }, hold(list));
  find("#misses-empty").hidden = list.childElementCount > 0;
}

/** @param {State} state @param {string} filter */
function show(state, filter) {
  const { now_ms, started_ms, load } = state;
  const rules = keyed(state.rules, (rule) => [rule.domain, rule.path]);
  const changed = latest?.filter !== filter || latest.state.load.generation !== load.generation;
  latest = { state, rules, filter, received: new Date() };
  record(OVERALL.key, state.totals, `${started_ms}`, now_ms);
  for (const [key, rule] of rules) record(key, rule, `${started_ms}/${load.generation}`, now_ms);
  for (const [key, track] of tracks) if (now_ms - track.at > CHART_MS) tracks.delete(key);

  setText(find("#replica"), `${location.host} · v${state.version} · up ${duration(now_ms - started_ms)}`);
  find("#draining").hidden = !state.draining;
  find("#shadow-mode").hidden = !state.shadow_mode;
  showLoad(state);
  showChart();
  showStore(state.store);
  showRules(state, rules, filter, changed);
  showRefused(state.refused_clients);
  showMisses(state);
}

/** @param {?string} problem */
function showConnection(problem) {
  const since = latest ? ` The figures below are from ${latest.received.toLocaleTimeString()}.` : "";
  setStatus(find("#connection"), problem ? "Unreachable" : "Live", problem ? "bad" : "good");
  setText(find("#offline-detail"), problem && `${problem}${since} Still trying.`);
  find("#offline").hidden = !problem;
  document.body.classList.toggle("stale", problem !== null);
  document.title = `${problem ? "Unreachable · " : ""}Headgate console`;
}

/** Gives the JSON answer, or a sentence that says what went wrong.
 * @template T @param {string} url @param {RequestInit} [init] @returns {Promise<{body: T} | {problem: string}>} */
async function request(url, init) {
  try {
    const response = await fetch(url, { ...init, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) return { body: await response.json() };
    const body = await response.json().catch(() => null);
    return { problem: String(body?.message ?? `The answer was HTTP ${response.status}.`) };
  } catch (error) {
    if (error instanceof SyntaxError) return { problem: "The answer was not JSON." };
    return { problem: error instanceof TypeError ? "The connection failed." : `No answer in ${duration(TIMEOUT_MS)}.` };
  }
}

/** @param {string} domain @param {string} descriptor */
async function explain(domain, descriptor) {
  const turn = ++tries;
  const result = find("#try-result");
  result.setAttribute("aria-busy", "true");
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify({ domain, descriptors: [descriptor] });
  /** @type {{body: Explanation[]} | {problem: string}} */
  const answer = await request("api/explain", { method: "POST", headers, body });
  if (turn !== tries) return;
  result.removeAttribute("aria-busy");
  if ("problem" in answer) {
    result.replaceChildren(create("#problem"));
    setText(find(".problem", result), answer.problem);
    return;
  }
  result.replaceChildren(...answer.body.map((explanation) => {
    const card = create("#explanation");
    const { matched, flags, limits } = explanation;
    setStatus(find(".status", card), matched ? "Matched" : "No match", matched ? "good" : "warn");
    showExplanation(card, explanation);
    showFlags(card, flags);
    sync(find(".limits", card), "#text-row", keyed(limits), setText);
    return card;
  }));
}

/** Replaces any poll that is due or under way. @param {number} delay */
function schedule(delay) {
  polls += 1;
  clearTimeout(timer);
  if (document.hidden) setStatus(find("#connection"), "Paused", "idle");
  else timer = setTimeout(poll, delay);
}

async function poll() {
  const turn = polls;
  const began = performance.now();
  const filter = input("#filter").value.trim();
  /** @type {{body: State} | {problem: string}} */
  const answer = await request(`api/state?${new URLSearchParams({ filter })}`);
  if (turn !== polls) return;
  schedule(Math.max(0, began + POLL_MS - performance.now()));
  if ("body" in answer) show(answer.body, filter);
  showConnection("problem" in answer ? answer.problem : null);
}

document.addEventListener("selectionchange", () => {
  const selection = getSelection();
  selected = selection?.rangeCount ? selection.getRangeAt(0) : null;
});
document.addEventListener("visibilitychange", () => schedule(0));
find("#filter").addEventListener("input", () => schedule(150));
find("#chart-all").addEventListener("click", () => {
  charted = OVERALL;
  for (const radio of find("#rules").querySelectorAll("input")) radio.checked = false;
  find("#chart-title").focus();
  showChart();
});
find("#try-form").addEventListener("submit", (event) => {
  event.preventDefault();
  void explain(input("#try-domain").value, input("#try-descriptor").value);
});
schedule(0);
