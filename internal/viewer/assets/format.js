const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const day = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const clock = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

export const count = (n) => whole.format(n);
export const short = (n) => compact.format(n);
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const when = (time) => `${day.format(new Date(time))}, ${clock.format(new Date(time))}`;

/** A missing reward is a dash. One that two decimals would round gets four, or as many as tell it from that rounding. */
export function reward(value) {
  if (value == null) return "–";
  const rounded = (digits) => Number(value.toFixed(digits));
  let digits = 2;
  while (digits < 12 && rounded(digits) !== rounded(12) && (digits < 4 || rounded(digits) === rounded(2))) digits++;
  return (value !== 0 && rounded(12) === 0 ? value.toPrecision(1) : value.toFixed(digits)).replace("-", "−");
}

export function duration(ms) {
  if (ms < 1) return `${Math.round(ms * 1000)} µs`;
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 60e3) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 3600e3) return `${Math.floor(ms / 60e3)} min ${Math.floor((ms % 60e3) / 1000)} s`;
  return `${Math.floor(ms / 3600e3)} h ${Math.floor((ms % 3600e3) / 60e3)} min`;
}

/** Milliseconds since the epoch, with the fraction that Date drops. */
export function instant(time) {
  return Date.parse(time) + Number(`0.${/\.\d{3}(\d+)/.exec(time)?.[1] ?? 0}`);
}

/** How long a rollout, model call or tool call took, or "" if it is not over. */
export const took = ({ started, ended }) => (started && ended ? duration(Math.max(0, instant(ended) - instant(started))) : "");

/** Shortens a UUID to the prefix that the command line accepts, and leaves a chosen name alone. */
export const shortID = (id) => (/^[0-9a-f-]{32,}$/.test(id) ? id.slice(0, 8) : id);

export function oneLine(text, limit = 200) {
  const line = text.slice(0, 4 * limit).replace(/\s+/g, " ").trim();
  return line.length > limit || text.length > 4 * limit ? `${line.slice(0, limit).toWellFormed()}…` : line;
}

export const shellWord = (word) => (/^[\w./:@%+=-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
