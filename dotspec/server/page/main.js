// The controls. A message is answered twice, with speculation and then without.

import { Failure, fetchModel, streamReply } from "./api.js";
import { Conversation } from "./conversation.js";
import { $ } from "./dom.js";
import { clearInspector, drawLegend } from "./inspector.js";
import { Panel } from "./panel.js";
import { reason, verdict } from "./verdict.js";

const conversation = new Conversation();
const fast = new Panel("fast");
const plain = new Panel("plain");
let question = null; // the one that the panels answer: { text, isRaw }
let running = null; // an AbortController, while a reply is under way
let isFollowing = false; // the view moves with the reply, until the reader takes over

async function send() {
  const text = $("message").value;
  if (running || !text.trim()) return;
  $("message").value = "";
  if (question) conversation.add(question, fast.reply);
  await answer({ text, isRaw: $("raw").checked });
}

async function answer(asked) {
  show(asked);
  setRunning(new AbortController());
  let panel = fast;
  try {
    if (!$("model").textContent) await loadModel(); // it may have needed the key
    const fields = sharedFields();
    const depth = Number($("depth").value) || "auto";
    // One after the other: together they would share their passes, and their speed.
    await fill(fast, { ...fields, drafter: $("drafter").value, draft_tokens: depth });
    panel = plain;
    await fill(plain, { ...fields, draft_tokens: 0 });
    $("reason").textContent = reason(fast.reply, plain.reply, depth !== "auto");
  } catch (error) {
    const isStopped = running.signal.aborted;
    panel.cut(isStopped ? "stopped" : "failed");
    if (!isStopped && !fast.reply.tokens.length) takeBack();
    if (!isStopped) report(error);
  }
  $("verdict").textContent = verdict(fast.reply, plain.reply);
  setRunning(null);
  follow();
}

function sharedFields() {
  const messages = [...conversation.messages, { role: "user", content: question.text }];
  return {
    ...(question.isRaw ? { prompt: question.text } : { messages }),
    temperature: $("temperature").value ? Number($("temperature").value) : null,
    max_tokens: Number($("most").value),
    seed: Math.floor(Math.random() * 2 ** 31), // the same for both, so that sampled replies agree too
  };
}

async function fill(panel, fields) {
  for await (const event of streamReply(fields, $("key").value, running.signal)) {
    panel.add(event);
    if (panel === fast) follow();
  }
}

function show(asked) {
  question = asked;
  $("question").textContent = asked?.text ?? "";
  fast.clear();
  plain.clear();
  clearInspector();
  for (const id of ["error", "verdict", "reason"]) $(id).textContent = "";
  isFollowing = true;
  $("question").scrollIntoView();
}

function follow() {
  if (isFollowing) fast.scrollToEnd();
}

// A message that got no reply at all goes back into its box.
function takeBack() {
  $("message").value = [question.text, $("message").value].filter(Boolean).join("\n");
  show(null);
}

function setRunning(controller) {
  running = controller;
  $("stop").hidden = !running;
  $("send").disabled = Boolean(running);
  $("again").disabled = Boolean(running) || !question;
  $("reset").disabled = Boolean(running);
}

function report(error) {
  $("error").textContent = error instanceof Failure ? error.message : "The page could not read the server's reply.";
  if (error.needsKey) {
    $("locked").hidden = false;
    $("key").focus();
  }
}

async function loadModel() {
  const model = await fetchModel($("key").value);
  $("model").textContent = model.id;
  $("locked").hidden = true;
  for (const option of $("drafter").options) option.disabled = !["auto", ...model.drafters].includes(option.value);
  if ($("drafter").selectedOptions[0].disabled) $("drafter").value = "auto";
  if (model.id === "fable") {
    // It is too small for guesses to save time, so "auto" would make almost none.
    if ($("depth").value === "auto") $("depth").value = "3";
    $("temperature").value ||= "0";
    if (!question) $("message").value ||= "Tell me a story about Mira the fox.";
  }
}

$("form").onsubmit = event => {
  event.preventDefault();
  send();
};
$("message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("again").onclick = () => $("form").reportValidity() && answer(question);
$("reset").onclick = () => {
  conversation.clear();
  show(null);
  setRunning(null);
  $("message").focus();
};
for (const kind of ["wheel", "pointerdown", "keydown"]) {
  $("scroller").addEventListener(kind, () => (isFollowing = false), { passive: true });
}

drawLegend();
clearInspector();
loadModel().catch(report);
