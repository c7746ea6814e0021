// What the two replies show: whether their tokens agree, and why speculation gained little where it did.

export function verdict(fast, plain) {
  const shared = Math.min(fast.tokens.length, plain.tokens.length);
  const agree = fast.tokens.slice(0, shared).every((token, i) => token === plain.tokens[i]);
  const areFinished = fast.isFinished && plain.isFinished;
  if (!agree || (areFinished && fast.tokens.length !== plain.tokens.length)) return "The replies differ.";
  if (areFinished) return `The same ${shared} tokens both ways.`;
  if (shared) return `Cut off after the same ${shared} tokens both ways.`;
  return fast.tokens.length ? "Cut off before the replies could be compared." : "";
}

export function reason(fast, plain, isDepthFixed) {
  if (!fast.isFinished || !plain.isFinished || fast.passes < 2) return "";
  const { draft_mode: mode, draft_n: drafted, draft_n_accepted: accepted } = fast.timings;
  const gain = fast.timings.predicted_per_second / plain.timings.predicted_per_second;
  if (drafted < fast.passes / 2) {
    if (mode === "lookup") return "Few guesses: lookup can only guess text that has come before.";
    if (!isDepthFixed) return "Few guesses, since they did not save time here. Set “Guesses a round” to see them anyway.";
  }
  if (gain > 1.05) return `Speculation was ${gain.toFixed(2)} times as fast.`;
  if (accepted < drafted / 2) return "Speculation was no faster, since most guesses were wrong.";
  return "Speculation saved passes but no time. On a very small model, a guess costs about as much as a pass.";
}
