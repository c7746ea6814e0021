// Draws one reply: its figures, a bar for each pass, and its tokens in the colours of their sources.

import { $, add } from "./dom.js";
import { inspect } from "./inspector.js";
import { Reply } from "./reply.js";

export class Panel {
  #root;
  #chosen;

  constructor(id) {
    this.#root = $(id);
    this.#root.append($("panel").content.cloneNode(true));
    this.#part("reply").onkeydown = event => this.#step(event);
    this.clear();
  }

  clear() {
    this.reply = new Reply();
    this.#chosen = -1;
    this.#part("reply").replaceChildren();
    this.#part("passes").replaceChildren();
    this.#drawFigures();
  }

  add(event) {
    for (const number of this.reply.add(event)) this.#drawRound(number);
    this.#drawFigures();
  }

  cut(ending) {
    this.reply.ending = ending;
    this.#drawFigures();
  }

  scrollToEnd() {
    const last = this.reply.endingNote ? this.#part("ending") : this.#part("reply").lastElementChild;
    last?.scrollIntoView({ block: "nearest" });
  }

  #part(name) {
    return this.#root.querySelector(`.${name}`);
  }

  #drawFigures() {
    const { passes, tokens, timings, endingNote } = this.reply;
    this.#part("per-pass").textContent = passes ? ((tokens.length - 1) / passes).toFixed(2) : "–";
    this.#part("count").textContent = tokens.length ? passes : "–";
    this.#part("speed").textContent = timings && passes ? timings.predicted_per_second.toFixed(1) : "–";
    this.#part("ending").textContent = endingNote;
  }

  // A round's first tokens are its accepted guesses, and the one after them is the model's own.
  #drawRound(number) {
    const round = this.reply.rounds[number];
    const words = add(this.#part("reply"), "span", "round");
    const bar = add(this.#part("passes"), "div");
    round.texts.forEach((text, i) => {
      const source = round.guesses[i]?.accepted ? round.guesses[i].source : "trunk";
      const token = round.bytes[i] ? add(words, "span", "token", text) : add(words, "span", "token end");
      token.dataset.source = source;
      add(bar, "i").dataset.source = source;
    });
    for (const node of [words, bar]) {
      node.onclick = () => this.#choose(number, node);
      // Not `pointerenter`, which also fires when the text scrolls under a resting pointer.
      node.onpointermove = event => {
        if (event.pointerType === "mouse" && !node.classList.contains("chosen")) this.#choose(number, node);
      };
    }
  }

  #step(event) {
    const rightwards = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!rightwards) return;
    event.preventDefault();
    const words = this.#part("reply");
    const step = getComputedStyle(words).direction === "rtl" ? -rightwards : rightwards;
    const number = Math.max(this.#chosen + step, 0);
    if (number < words.children.length) this.#choose(number, words.children[number]);
  }

  #choose(number, keptInView) {
    this.#chosen = number;
    for (const node of document.querySelectorAll(".chosen")) node.classList.remove("chosen");
    for (const name of ["reply", "passes"]) this.#part(name).children[number].classList.add("chosen");
    inspect(this.reply, number);
    keptInView.scrollIntoView({ block: "nearest" }); // the cards may have made the footer taller
  }
}
