// The legend, and the cards of one round: each guess with its fate, then the model's own token.

import { $, add } from "./dom.js";

const SOURCES = {
  trunk: "the model itself",
  mtp: "MTP head",
  model: "draft model",
  lookup: "lookup",
  grammar: "grammar",
};

export function drawLegend() {
  for (const [source, name] of Object.entries(SOURCES)) add($("legend"), "span", "", name).dataset.source = source;
}

export function clearInspector() {
  $("title").textContent = "Round";
  $("about").textContent = "Point at a token to see its round.";
  $("guesses").replaceChildren();
}

export function inspect(reply, number) {
  const round = reply.rounds[number];
  const labels = reply.labels(number);
  const accepted = round.guesses.filter(guess => guess.accepted).length;
  $("title").textContent = number ? `Round ${number}` : "The prompt's pass";
  $("about").textContent = number ? summary(round, accepted) : "Reading the prompt gives the first token.";
  $("guesses").replaceChildren();
  round.guesses.forEach((guess, i) => drawGuess(guess, guess.accepted ? labels.tokens[i] : labels.guesses[i]));
  for (const label of labels.tokens.slice(accepted)) drawCard(label, "trunk", ["the model's own pick"]);
}

function summary(round, accepted) {
  const guesses = round.guesses.length ? `${accepted} of ${round.guesses.length} guesses accepted` : "No guesses";
  return `${guesses}, in ${(1000 * round.seconds).toFixed(1)} ms. Drafting stopped: ${round.stopped}.`;
}

function drawGuess(guess, label) {
  const fate = guess.accepted ? "accepted" : guess.reached ? "rejected" : "never reached";
  let odds = `drafter ${percent(guess.draft_probability)}`;
  if (guess.reached) odds += `, model ${percent(guess.target_probability)}`;
  const card = drawCard(label, guess.source, [`${SOURCES[guess.source]}: ${fate}`, odds]);
  card.classList.toggle("rejected", !guess.accepted);
}

function drawCard(label, source, notes) {
  const card = add($("guesses"), "div", "guess");
  card.dataset.source = source;
  const heading = add(card, "b");
  if (label.isPartial) add(heading, "small", "", "part of ");
  add(heading, "bdi", "", label.isEnd ? "end of reply" : JSON.stringify(label.text));
  for (const note of notes) add(card, "div", "", note);
  return card;
}

function percent(share) {
  return `${(100 * share).toFixed(share > 0.1 ? 0 : 1)}%`;
}
