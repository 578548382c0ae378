"""Parameters that a dialect does not read: refused if they would change a reply, else hints."""

import difflib
from collections.abc import Collection

from rollstream.producers.gateway.chat_request import ChatRequest, safe_name
from rollstream.producers.gateway.dialects.interface import Json

_MAX_UNREAD = 256

# One dialect reads each of these, so in another it is a mistake.
_OF_A_DIALECT = {
    *("messages", "input", "prompt", "system", "instructions", "previous_response_id"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_total_tokens"),
    *("temperature", "frequency_penalty", "presence_penalty", "stop", "stop_sequences"),
    *("tools", "tool_choice", "response_format", "output_format", "logprobs", "top_logprobs"),
    *("chat_template_kwargs", "continue_final_message", "echo"),
}
# OpenAI's and Anthropic's, then those of vLLM, SGLang, llama.cpp, TGI and Ollama.
_OFF_WHEN_EMPTY = _OF_A_DIALECT | {
    *("audio", "background", "compaction", "function_call", "functions", "logit_bias", "suffix"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"),
    *("choices", "ebnf", "grammar", "json_schema", "regex", "structural_tag", "format"),
    *("allowed_token_ids", "bad_words", "banned_strings", "logits_processors", "sampling_params"),
    *("custom_logit_processor", "ignore_eos", "min_tokens", "min_new_tokens", "max_new_tokens"),
    *("stop_token_ids", "stop_regex", "include_stop_str_in_output", "no_stop_trim", "n_predict"),
    *("min_p", "top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"),
    *("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "use_beam_search", "samplers"),
    *("chat_template", "documents", "prompt_embeds", "input_ids", "truncate_prompt_tokens"),
    *("lora", "lora_path", "thread"),
}
_OFF_AT_ONE = {
    *("n", "best_of", "num_beams", "length_penalty", "repetition_penalty", "repeat_penalty"),
    *("typical_p", "tfs_z", "do_sample", "add_generation_prompt"),
}


def judge_unread(ask: ChatRequest, unread: Json, known: Collection[str]) -> None:
    """`known` are the parameters that the dialect reads."""
    given = {name: value for name, value in unread.items() if value is not None}
    if len(given) > _MAX_UNREAD:
        ask.refuse("the body", f"it has over {_MAX_UNREAD} unknown parameters")
        return
    misspelt = _OF_A_DIALECT.intersection(known)
    for name, value in given.items():
        if name in _OFF_AT_ONE or name in _OFF_WHEN_EMPTY:
            if value != 1 if name in _OFF_AT_ONE else value:
                remedy = "leave it out, or add it to gateway.ignore"
                ask.refuse(name, f"this parameter cannot be honoured: {remedy}")
        elif meant := difflib.get_close_matches(name[:60].lower(), misspelt, 1, cutoff=0.9):
            ask.refuse(safe_name(name), f"no such parameter: did you mean {meant[0]}?")
        elif name in ("mcp_servers", "web_search_options") and value != []:
            ask.pass_over_tool(name)
        elif value:
            ask.pass_over(f"{safe_name(name)} has no effect here")
