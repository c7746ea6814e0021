// One reply as data: its rounds, its tokens' bytes, and how it ended.

const ENDINGS = {
  length: "Cut off: the reply reached its limit of tokens.",
  stopped: "Cut off: you stopped the reply.",
  failed: "Cut off: the reply did not arrive whole.",
};

export class Reply {
  rounds = []; // the server's `trace`; round 0 is the prompt's pass
  tokens = [];
  answer = ""; // without the thinking
  timings = null;
  ending = null; // the finish_reason, "stopped" or "failed"
  #bytes = [];
  #offsets = []; // where each round begins in #bytes

  // Takes one event of the stream, and returns the numbers of its rounds.
  add({ choices: [choice], timings }) {
    this.answer += choice.delta?.content ?? choice.text ?? "";
    this.ending = choice.finish_reason;
    this.timings = timings;
    return choice.trace.map(round => {
      this.#offsets.push(this.#bytes.length);
      this.#bytes.push(...round.bytes.flatMap(piece => piece ?? []));
      this.tokens.push(...round.tokens);
      return this.rounds.push(round) - 1;
    });
  }

  get passes() {
    return Math.max(this.rounds.length - 1, 0);
  }

  get isFinished() {
    return Boolean(this.timings);
  }

  get endingNote() {
    return ENDINGS[this.ending] ?? "";
  }

  // Labels for the tokens that a round emitted, and for its guesses, which part from them at the first wrong one.
  labels(number) {
    const round = this.rounds[number];
    const start = this.#offsets[number];
    const guessed = round.guesses.map(guess => guess.bytes);
    const alongGuesses = [...this.#bytes.slice(0, start), ...guessed.flatMap(piece => piece ?? [])];
    return {
      tokens: labels(round.bytes, this.#bytes, start),
      guesses: labels(guessed, alongGuesses, start),
    };
  }
}

// A token may hold only some bytes of a character. It is then labelled with the whole character, found in `bytes`.
function labels(pieces, bytes, start) {
  const isInsideCharacter = offset => (bytes[offset] & 0xc0) === 0x80;
  return pieces.map(piece => {
    if (!piece) return { isEnd: true };
    let from = start;
    start += piece.length;
    let to = start;
    while (from > 0 && isInsideCharacter(from)) from--;
    while (isInsideCharacter(to)) to++;
    const text = new TextDecoder().decode(Uint8Array.from(bytes.slice(from, to)));
    return { text: text.replaceAll("\ufffd", "…"), isPartial: to - from > piece.length || text.includes("\ufffd") };
  });
}
