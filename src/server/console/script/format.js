// Turns numbers and clients' text into what people read.

export const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const MOMENT = new Intl.DateTimeFormat("en-GB", {
  day: "numeric",
  month: "short",
  year: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  timeZoneName: "short",
});

/** The most characters shown from each end of a long text. */
const SHOWN_AT_EACH_END = 36;

/**
 * Control and direction characters would reorder a value, or hide why it missed. The two joiners and the tags of
 * flags are not among them, since Persian and emoji are written with those.
 */
const HIDDEN = /(?![\n\t\p{Join_Control}\u{e0020}-\u{e007f}])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/** The most names given in a list of them. */
const MAX_NAMED = 5;

/** @param {string[]} names */
export function someOf(names) {
  const unnamed = names.length - MAX_NAMED;
  return names.slice(0, MAX_NAMED).join(", ") + (unnamed > 0 ? ` and ${unnamed} more` : "");
}

/** @param {number} number */
export function figure(number) {
  if (number >= 100 && number < 10_000) return whole.format(number);
  return compact.format(Math.round(number * 10) / 10);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function plural(count, noun) {
  return `${whole.format(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Gives the two largest units, as in "1 h 59 min".
 * @param {number} ms
 */
export function duration(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (seconds < 60) return `${seconds} s`;
  if (minutes < 60) return withRest(`${minutes} min`, seconds % 60, "s");
  if (hours < 48) return withRest(`${hours} h`, minutes % 60, "min");
  return withRest(`${Math.floor(hours / 24)} days`, hours % 24, "h");
}

/**
 * @param {string} text
 * @param {number} rest
 * @param {string} unit
 */
function withRest(text, rest, unit) {
  return rest === 0 ? text : `${text} ${rest} ${unit}`;
}

/**
 * How long until something happens, as in "in 5 min".
 * @param {number} ms
 */
export function fromNow(ms) {
  return ms < 1000 ? "in under a second" : `in ${duration(ms)}`;
}

/**
 * An instant in the reader's time zone, which it names.
 * @param {string | number | Date} time
 */
export function moment(time) {
  return MOMENT.format(new Date(time));
}

/**
 * An instant to come, and how far off it is.
 * @param {string | number} time
 * @param {number} now
 */
export function deadline(time, now) {
  return `${moment(time)} (${fromNow(new Date(time).getTime() - now)})`;
}

/**
 * Spells out hidden characters, as in `\u{202e}`.
 * @param {string} text
 */
export function spellOutHidden(text) {
  return text.replace(HIDDEN, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}

/**
 * Reverses `spellOutHidden` in a descriptor, so that what the page shows can be pasted into it.
 * @param {string} descriptor
 */
export function readSpelledOut(descriptor) {
  // An escaped backslash is matched too, so that its second half is not taken to start a character.
  return descriptor.replace(/\\\\|\\u\{([0-9a-f]{1,5})\}/g, (match, digits) => {
    if (digits === undefined) return match;
    const character = String.fromCodePoint(Number.parseInt(digits, 16));
    return spellOutHidden(character) === match ? character : match;
  });
}

/**
 * Leaves out the middle of a long text, since two long values often differ only at their ends.
 * @param {string} text
 */
export function shorten(text) {
  const characters = Array.from(text);
  if (characters.length <= 3 * SHOWN_AT_EACH_END) return text;
  return `${characters.slice(0, SHOWN_AT_EACH_END).join("")}…${characters.slice(-SHOWN_AT_EACH_END).join("")}`;
}
