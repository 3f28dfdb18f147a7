// One answer, from the request to its last token.

import { events, post } from "./api.js";
import * as models from "./models.js";

/**
 * Fills `answer` in, and calls `onNews` with what it waits for, or with nothing once it has text.
 * It never throws: however the answer ends, it has a `finish`.
 */
export async function write(answer, request, signal, onNews) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  let response = null;
  const noteLoading = () => {
    if (response || answer.finish || models.cardOf(request.model)?.is_loaded !== false) return;
    onNews("Loading the model. Its first answer can take a while…");
  };
  models.refresh().then(noteLoading, () => {}); // if that fails, so does the request
  try {
    response = await post("v1/chat/completions", body, signal);
    answer.nDropped = Number(response.headers.get("X-Dropped-Messages"));
    onNews("Reading the chat…");
    for await (const { choices, model, usage, timings } of events(response)) {
      const { delta, finish_reason: finish } = choices[0] ?? {};
      answer.model ||= model; // none is chosen if the list of models never came
      answer.content += delta?.content ?? "";
      answer.reasoning += delta?.reasoning_content ?? "";
      if (finish) answer.finish = finish;
      if (usage) Object.assign(answer, { usage, timings });
      if (answer.content || answer.reasoning) onNews();
    }
    // The API has one word for both limits.
    const isAtLimit = answer.usage?.completion_tokens >= request.max_tokens;
    if (answer.finish === "length" && !isAtLimit) answer.finish = "context";
  } catch ({ message, code }) {
    answer.finish = signal.aborted ? "stopped" : "error";
    if (!signal.aborted) answer.error = { message, code };
  }
}
