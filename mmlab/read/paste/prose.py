"""Reads the model, versions, GPU, image size and symptom that an issue gives in words."""

import re

from mmlab.core import limits
from mmlab.core.deployment import Deployment
from mmlab.core.facts import read_facts
from mmlab.core.gpus import find_gpu
from mmlab.core.messages import join, say

_VERSION = (
    r"(?:[\W_]{0,24}+(?:version|is|v|版本[是为]?)){0,3}[\W_]{0,24}+(?<![\d.])"
    r"(%s\.\d{1,3}\.\d{1,3}(?:\.\d)?(?:\.?(?:post|rc|dev)\d{1,5}){0,2})"
)
_VLLM = r"(?i)(?<![a-z])vllm(?:-openai)?" + _VERSION % "0"
_TRANSFORMERS = r"(?i)(?<![\w-])transformers" + _VERSION % "[45]"
_FAMILIES = (
    r"gemma|llama|qwen|qvq|pixtral|m(?:in)?istral|llava|internvl|smolvlm|glm|phi|minicpm|idefics"
    r"|molmo|ovis|kimi-vl|olmocr|ui-tars|mimo-vl|ernie|keye"
)
# A hub id, or a name with a size in it, such as gemma-3-27b-it.
_MODEL = (
    rf"(?i)(?:huggingface\.co/|(?<![\w./-]))((?:[\w-]{{1,40}}/)?(?=[\w.-]{{0,20}}(?:{_FAMILIES}))"
    r"[\w.-]{1,60}?[-_]e?\d{1,4}(?:\.\d)?[bm]\b(?:[\w.-]{0,60}\w)?)"
    r"|huggingface\.co/(?!docs|datasets|spaces|blog|api|collections)([\w-]{1,40}/[\w.-]{0,80}\w)"
)
_MODEL_IN_WORDS = (
    r"(?i)(?<![a-z])(gemma[ -]?[34]|llama[ -]?guard[ -]?4|llama[ -]?4[ -](?:scout|maverick)"
    r"|qwen[ -]?(?:2|2\.5|3)[ _-]?vl|qwen3\.[5-9]|pixtral|internvl[\d._]{0,3}\d|glm-?4\.\dv"
    r"|llama[ -]?3\.2[ -]vision|gemma[ -]?3n|kimi-vl|minicpm-[vo]|paddleocr-vl"
    r"|(?:deepseek|dots|glm|hunyuan)[.-]?ocr)"
    r"(?:[ _-]?(\d{1,3}b))?(?![a-z\d]|\.\d)"
)
_GPU = r"(?i)\b(?:\d ?[x×] ?)?((?:RTX ?(?:PRO )?|G?[A-Z])\d{1,4}\w?(?:[ -]\d+ ?GB)?)"
_SIZE = r"(?<![\w.])([1-9]\d{0,4}) ?[x×*] ?([1-9]\d{0,4})(?![\d.]?\d| ?(?:GB?|[x×*] ?\d))"
_ABOUT_AN_IMAGE = r"(?i)image|picture|photo|screenshot|png|jpe?g|\bpx|pixels|resolution|图|分辨率"

# An answer that loops also seems to hang, and one of white space seems empty, so repeats go first.
_SYMPTOMS = {
    "repeats": r"\brepeat(?:s|ing)\b(?! \d+x)|\brepetiti(?:on|ve)\b(?! penalty)|\bin a loop\b"
    r"|\brepeated (?:out|text|tok|word|sen|phr|char|con)|\b(?:is|are|gets?) repeated\b"
    r"|\b(?:infinite|endless)\w* (?:loop|gen|white|space|newl|line)|\bwithout end\b"
    r"|\b(?:white ?space|spaces|newlines) (?:until|up to|for ?ever)|\bnever (?:stops|ends)"
    r"|(?<![!\w])!{6}|!{20}|exclamation (?:marks|points)|感叹号|重复|复读",
    "empty": r"\bempty (?:out|resp|cont|str|text|answer|repl|compl)|(?:<pad>){3}"
    r"|\b(?:back|returns?|is|are) empty|\b(?:outputs?|returns?|generates?) nothing"
    r"|(?:输出|返回|结果|内容)[都均]?[为是]空|空字符串",
    "hangs": r"\bhang(?:s|ing)?\b|\bstuck\b|\bfreezes\b|\bunresponsive\b|\bwaits? for ?ever"
    r"|\bnever (?:return|finish|respond|answer|complete|(?:comes?|came) back)"
    r"|卡住|卡死|无响应|没有响应",
}
_COMPLAINT = "|".join(
    [
        r"\[Bug\]|(?:\bnot|n't) work|\bcrash\w*|\bfail\w*|errors?\b|\bexceptions?\b|\bwrong\b",
        r"\bincorrect\b|\bOOM|\bleak|\bunable\b|\bcan(?:not|'t)\b|\b(?:problem|issue)s?\b",
        r"gibberish|garbage(?! collect)|garbled|nonsens|胡言乱语|\bnan (?:logits|logprobs)",
        r"\b(?:HTTP|gets?|gives?|returns?)(?: a)? [45]\d\d\b|报错|失败|异常|错误|无法|乱码",
        *_SYMPTOMS.values(),
    ]
)
_DENIAL = (
    r"(?:(?:\bno|\bnot|n't|\bnever|\bnothing|\bwithout|\bavoid\w*|\bprevent\w*)"
    r" +(?:(?!stop)\w+ +(?:or +)?)?|不会?|没有|避免)"
)
_ERROR_LEAD_IN = (
    r"(?i)(?:\b(?:error|exception)(?: message)?(?: is| like| below| appears| occurs)?"
    r"|\b(?:fails|crashes) with|(?:报错|错误)(?:信息)?(?:如下|是|为)?)[*\s]{0,4}[:：][*\s]{0,4}"
)
# Headings, comments, rules, and the check boxes of an issue's form.
_BOILERPLATE = r"(?m)^[ \t]*(?:[-*] \[[ xX]\].*|_No response_|[-=*_`>]*|(?:#|//).*)$"
_READ_ELSEWHERE = (
    r"`[^`\n]{0,200}?(?:vllm serve|-m vllm\.|docker run|curl)[^`]*`"
    r"|(?<![\w-])[\w-]{1,80}\.(?:py|sh|ya?ml|json|log)\b|(?m:^[ \t]*\d\.)"
    r"|(?m:^(?:\[(?:Unit|Service|Install)\]|Description=.*)$)"  # of a systemd unit
)
_ANSWER_CHARS = 4000
_LABELS = {
    "model": "paste.label-model",
    "vllm": "paste.label-vllm",
    "transformers": "paste.label-transformers",
    "gpu": "paste.label-gpu",
}


def own_words(prose: str) -> str:
    """Return the prose without its headings, comments and check boxes."""
    return re.sub(_BOILERPLATE, "", prose[: limits.PROSE_CHARS]).strip()


def _says(words: str, pattern: str) -> bool:
    """Return whether the words match the pattern somewhere without denying it."""
    if not words:  # spares compiling the patterns
        return False
    for match in re.finditer(pattern, words, re.IGNORECASE):
        before = words[max(0, match.start() - 30) : match.start()]
        if not re.search(f"(?i){_DENIAL}$", before):
            return True
    return False


def complains(prose: str) -> bool:
    return _says(own_words(prose), _COMPLAINT)


def symptom_in(prose: str) -> str | None:
    words = own_words(prose)
    return next((name for name, pattern in _SYMPTOMS.items() if _says(words, pattern)), None)


def symptom_of_answer(answer: str) -> str | None:
    """Return the symptom that a pasted answer shows."""
    head = answer[:_ANSWER_CHARS]
    if "<pad>" * 5 in head:
        return "empty"
    loops = any(
        len(set(repeat[1])) > 2 and re.search(r"[^\W\d]", repeat[1])
        for repeat in re.finditer(r"(.{8,80}?)\1{3}", head)
    )
    return "repeats" if loops or "!" * 20 in head or "\\n" * 20 in head else None


def may_matter(prose: str) -> bool:
    """Return whether prose says more than facts that were read, that all is well, or what follows.

    Only listed words are known to be harmless, so a complaint that nobody thought of counts.
    """
    words = own_words(prose)
    if not words:
        return False
    if complains(prose):
        return True
    words = re.sub(rf"(?i){_DENIAL}(?:{_COMPLAINT})\w*", " ", words)
    for pattern in (_READ_ELSEWHERE, _VLLM, _TRANSFORMERS, _MODEL, _MODEL_IN_WORDS):
        words = re.sub(pattern, " ", words)
    words = re.sub(_GPU, lambda name: " " if find_gpu(name[1]) else name[0], words)
    if image_size_in(prose):
        words = re.sub(_SIZE, " ", words)
    harmless = set(read_facts("harmless_words.toml")["words"].split())
    return not harmless.issuperset(re.findall(r"[^\W_]+", words.lower()))


def quoted_errors(prose: str) -> list[str]:
    """Return what stands in quotes after "error", or follows words such as "the error is:"."""
    after_colon = _ERROR_LEAD_IN + r"""[`"“]?([A-Za-z][^`\n]{15,400})"""
    in_quotes = r"""(?i)\berror(?: message)? [`"“]([A-Za-z\d][^`"”\n]{15,400})[`"”]"""
    return (re.findall(in_quotes, prose) or re.findall(after_colon, prose))[:20]


def leads_to_error(prose: str) -> bool:
    return bool(re.search(_ERROR_LEAD_IN + r"\s*\Z", prose[-100:]))


def leads_to_answer(prose: str) -> bool:
    """Return whether the next block is an answer. Else its repeats may be a prompt's markers."""
    return bool(re.search(r"(?i)output|answer|respon|result|repl[yi]|输出|结果|回答", prose[-80:]))


def image_size_in(prose: str) -> tuple[int, int] | None:
    """Return the one image size that is named. Of two, one is usually the control."""
    if not prose:
        return None
    sizes = set()
    for size in re.finditer(_SIZE, prose):
        if re.search(_ABOUT_AN_IMAGE, prose[max(0, size.start() - 30) : size.end() + 15]):
            sizes.add((int(size[1]), int(size[2])))
    return sizes.pop() if len(sizes) == 1 else None


def _models(text: str) -> list[str]:
    """Return the models in the order in which they are named, without those within a longer one."""
    named = [hub_id or linked for hub_id, linked in re.findall(_MODEL, text)]
    if not named:
        in_words = re.findall(_MODEL_IN_WORDS, text)
        named = ["-".join(" ".join(groups).lower().split()) for groups in in_words]
    longest = sorted(dict.fromkeys(named[:50]), key=len, reverse=True)
    kept = [
        name
        for index, name in enumerate(longest)
        if not any(name.lower() in longer.lower() for longer in longest[:index])
    ]
    return sorted(kept, key=named.index)


def named_in(prose: str) -> dict[str, list[str]]:
    """Return the different values that the prose names, by a Deployment's fields."""
    if not prose:
        return {}
    gpus = {gpu.name: name for name in re.findall(_GPU, prose)[:200] if (gpu := find_gpu(name))}
    named = {
        "model": _models(prose),
        "vllm": list(dict.fromkeys(re.findall(_VLLM, prose))),
        "transformers": list(dict.fromkeys(re.findall(_TRANSFORMERS, prose))),
        "gpu": list(gpus.values()),
    }
    return {name: values for name, values in named.items() if values}


def fill_from_prose(deployment: Deployment, prose: str) -> tuple[Deployment, list[str]]:
    """Fill in what nothing else has told, and say so. Of two versions, neither is taken."""
    taken, notes = {}, []
    for name, values in named_in(prose).items():
        if getattr(deployment, name):
            continue
        what = say(_LABELS[name])
        if len(values) == 1 or name == "model":
            taken[name] = values[0]
            notes.append(say("paste.taken-from-prose", what=what, value=values[0]))
        else:
            notes.append(say("paste.several-named", what=what, values=join(values[:5], ", ")))
    return deployment.changed(**taken), list(notes)
