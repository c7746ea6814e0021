// The turns before the one in the panels. The model gets them with each new message.

import { $, add } from "./dom.js";

export class Conversation {
  messages = [];

  // A reply that was cut off stays as far as it came. Raw text is shown, and is no part of what the model gets.
  add(question, reply) {
    add($("history"), "p", "message user", question.text).dir = "auto";
    add($("history"), "p", "message assistant", reply.answer).dir = "auto";
    add($("history"), "p", "ending", reply.endingNote);
    if (question.isRaw) {
      add($("history"), "p", "faint", "Raw text, which the model does not remember.");
    } else {
      this.messages.push({ role: "user", content: question.text }, { role: "assistant", content: reply.answer });
    }
  }

  clear() {
    this.messages = [];
    $("history").replaceChildren();
  }
}
