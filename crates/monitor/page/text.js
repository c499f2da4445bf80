// @ts-check
// Numbers as words, and words as elements. Text is only ever added as text, never parsed as HTML.

/** @typedef {number | null | undefined} Maybe */

const NONE = "–";

/**
 * @param {string} tag
 * @param {string} classes
 * @param {...(Node | string)} children
 * @returns {HTMLElement}
 */
export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

/**
 * Sets what is between backticks as code, and keeps each flag on one line.
 * @param {string} message
 * @returns {(Node | string)[]}
 */
export function prose(message) {
  return message.split(/(`[^`]*`|--[a-z][a-z-]{1,30})/).map((part, place) => {
    if (place % 2 === 0) return part;
    return part.startsWith("`") ? element("code", "", part.slice(1, -1)) : element("span", "flag", part);
  });
}

/**
 * @param {(value: number) => string} show
 * @returns {(value: Maybe) => string}
 */
const orNone = (show) => (value) => (value == null ? NONE : show(value));

export const count = orNone((value) => Math.round(value).toLocaleString("en"));

export const compact = orNone((value) =>
  value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 }),
);

export const score = orNone((value) => {
  const size = Math.abs(value);
  return size >= 1000 ? compact(value) : size < 0.001 && size > 0 ? value.toExponential(2) : value.toFixed(4);
});

export const milliseconds = orNone((ms) =>
  ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms.toFixed(ms < 1 ? 2 : 1)} ms`,
);

export const bytes = orNone((value) =>
  value >= 2 ** 30 ? `${(value / 2 ** 30).toFixed(1)} GiB` : `${Math.round(value / 2 ** 20)} MiB`,
);

export const duration = orNone((value) => {
  const seconds = Math.ceil(value);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours > 0) return `${hours} h ${minutes % 60} min`;
  return minutes > 0 ? `${minutes} min ${seconds % 60} s` : `${seconds} s`;
});

/** Seconds since 1970 in the reader's zone, with the day unless it is today. */
export const moment = orNone((seconds) => {
  const then = new Date(1000 * seconds);
  const time = then.toLocaleTimeString("en-GB");
  const day = then.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  return then.toDateString() === new Date().toDateString() ? time : `${day}, ${time}`;
});
