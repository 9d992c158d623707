"""Masks passwords, tokens and signatures in error messages and command lines."""

import re

MASK = "***"

# Every pattern must take linear time. So an unbounded repeat either ends the match, or cannot run over a second place
# at which its pattern could start.


def _unless_after(words: str, name: str) -> str:
    return f"(?={name})" + "".join(f"(?<!(?<![a-z]){word}[_ -])" for word in words.split()) + name


# A pass through a model, a tokenizer's token and a function's signature are no secrets.
_PASS = "[_-]" + _unless_after("backward bwd eval first forward fwd last multi per second single two", "pass")
_TOKEN = _unless_after("bos cls end eos image last mask max next num pad per sep start stop unk", "token")
_SIGNATURE = _unless_after("call forward function graph input method model output serving type", "signature")

# Whatever follows one of these names is a secret.
_SECRET_NAME = (
    rf"(?:pass(?:word|wd|phrase)|{_PASS}(?!\W{{1,4}}\d{{1,3}}(?![\w/+]))|pwd(?!=/)|secret"
    r"|(?:api|access|account|private|secret|subscription)[_ -]?key"
    r"|(?:access|api|auth|bearer|github|hf|hub|private|refresh|sas|security|session)[_-]?token)"
)
# These names also have harmless meanings, so the value decides. Among them is a secret's name that goes on, as in
# SECRET_KEY_BASE, unless it goes on to say where the secret is kept.
_DOUBTFUL_NAME = (
    rf"(?:{_TOKEN}|{_SIGNATURE}|credentials?|(?:(?<![a-z])|(?<=%3F))(?:sig|auth)|(?<=[?&])key|(?-i:_KEY)"
    r"|(?:password|secret|api_?key)[_\d](?!\w{0,20}(?:dir|env|file|name|path))\w{0,20})"
)
_ANY_NAME = f"(?:{_SECRET_NAME}|{_DOUBTFUL_NAME})"

# JSON inside another string has a backslash before each quote.
_QUOTE = r"""(?:\\?["'])"""
_OPENING = rf"(?:b?{_QUOTE})?"
_IS = rf"{_QUOTE}?(?:[ \t]*[:=][ \t]*|%3D){_OPENING}"
# This leaves out the colon of a sentence, as in "Unknown token: hello".
_IS_SET_TO = rf"(?:{_QUOTE} *: *|{_QUOTE}?[ \t]*=[ \t]*|%3D){_OPENING}"
_FLAG = r"(?<![\w-])-[\w-]{0,60}?"
# subprocess prints a command as a list.
_THEN_ARGUMENT = rf"(?:{_QUOTE},)? +{_QUOTE}?(?!-)"
_THEN_ITEM = rf"{_QUOTE}, ?b?{_QUOTE}"
_LATER_FLAG = r"\b[^\n;|&]{0,200}?(?<![\w-])"
_TOLD_AS = r" (?:provided|given|supplied|used|is|was)"

_ANY_VALUE = (
    r"(?!(?:none|null|true|false)\b)"
    r"""(?:(?<=\\")[^"\n]+(?=\\")|(?<=")(?:\\.|[^"\\\n])+|(?<=')(?:\\.|[^'\\\n])+"""
    r"""|(?!b?\\?["'])(?:(?![&;,][\w-]+=|[,;)}\]]{1,4}(?:\s|$))[^\s"'])+)"""
)
_KEY_CHARACTER = r"[a-z0-9_+/=%.~-]"
_WORD = rf"(?!\d{{1,7}}(?:\.\d{{1,20}})?(?![a-z0-9])|[\w.]{{1,60}}\(){_KEY_CHARACTER}{{6,}}"
_RANDOM_WORD = rf"(?=[a-z_-]{{0,40}}\d|[a-z]{{24}}|(?!/)[a-z0-9/+]{{40}})(?={_KEY_CHARACTER}{{10}}){_WORD}"
_REST_OF_HEADER = r"""[^\s"'][^\n"']*"""
_SCHEME = r"(?:basic|bearer|negotiate|token) "

_WELL_KNOWN_TOKENS = (
    r"(?:hf|api_org|gh[oprsu]|npm)_[A-Za-z0-9]{20,}",
    r"(?:github_pat_|glpat-|sk-|nvapi-|pypi-Ag|wandb_v1_|AIza)[\w-]{20,}",
    r"xox[a-z]-[\w-]{10,}",
    r"ya29\.[\w.-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"dapi[0-9a-f]{32}",
    r"eyJ[\w-]{8,}\.[\w.-]{8,}",  # a JSON Web Token
)

# Each rule is the text that stays, and the secret that follows it.
_RULES = (
    (r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----", r"[^-]+"),
    # A password in a URL may hold a slash, but digits before a slash are a port.
    (r"://[^\s:/\[]*:", r"(?:[^\s/]+|(?!\d+/)[^\s@]{1,200})(?=@)"),
    (r"https?://", r"[\w-]{20,}(?=:\*{0,3}@|@)"),
    (r"hooks\.slack\.com/services/|discord\.com/api/webhooks/", r"[\w/-]+"),
    (rf"authorization{_IS}{_SCHEME}", r"""[^\s"',;\\]+"""),
    (rf"(?:authorization|cookie){_IS}(?!{_SCHEME}|b?{_QUOTE})", _REST_OF_HEADER),
    (r"\bbearer ", _RANDOM_WORD),
    (_SECRET_NAME + _IS, _ANY_VALUE),
    (_FLAG + _SECRET_NAME + _THEN_ARGUMENT, _ANY_VALUE),
    (_DOUBTFUL_NAME + _IS_SET_TO, _WORD),
    (_FLAG + _DOUBTFUL_NAME + _THEN_ARGUMENT, _WORD),
    (rf"{_DOUBTFUL_NAME}(?:{_IS}| {_QUOTE}|{_TOLD_AS}:? {_OPENING})", _RANDOM_WORD),
    (rf"{_SECRET_NAME}{_TOLD_AS}: +{_OPENING}", _WORD),
    (rf"{_SECRET_NAME}(?:{_TOLD_AS})? +{_OPENING}", _RANDOM_WORD),
    (rf"\(b?{_QUOTE}[\w-]{{0,40}}?(?:{_SECRET_NAME}|authorization|cookie){_THEN_ITEM}", _ANY_VALUE),
    (rf"\(b?{_QUOTE}[\w-]{{0,40}}?{_DOUBTFUL_NAME}{_THEN_ITEM}", _RANDOM_WORD),
    (rf"auth(?:{_IS})?[(\[]b?{_QUOTE}[\w.@+-]{{0,80}}{_THEN_ITEM}", _ANY_VALUE),
    (rf"<\w{{0,40}}?{_ANY_NAME}(?:provided|value)?>", r"[^<\s]{6,}(?=</)"),
    # A short flag means a password only to certain programs.
    (rf"(?:sshpass{_QUOTE}?,? +{_QUOTE}?|\blogin{_LATER_FLAG})-p(?:{_THEN_ARGUMENT}|=|(?![\s'\"]))", _ANY_VALUE),
    (rf"\bmysql(?:dump|admin)?{_LATER_FLAG}(?-i:-p)|\bredis-cli{_LATER_FLAG}-a{_THEN_ARGUMENT}", _ANY_VALUE),
    (rf"(?:key|wandb login)(?:{_IS}|{_THEN_ARGUMENT})", r"[a-z0-9]{32,}"),
    (rf"(?<![\w-])(?:-u|--user){_THEN_ARGUMENT}[\w.@-]{{1,80}}:", r"""[^\s"']+"""),
    (r"(?<![\w-])|\\n|%20|%3D", f"(?-i:{'|'.join(_WELL_KNOWN_TOKENS)})"),
)


# In an error, a key is usually a dictionary's. In a command it is usually a secret, whatever its value looks like.
_KEY = "[_-]" + _unless_after("cache image input label metric monitor output sort target text", "key")
_COMMAND_RULES = ((rf"{_KEY}(?:=|{_THEN_ARGUMENT}){_OPENING}", _ANY_VALUE),)


def mask_secrets(text: str, *, is_command: bool = False) -> str:
    """Return the text with `***` for each secret. Mask before shortening, since half a secret is not recognised."""
    for kept, secret in (*_RULES, *(_COMMAND_RULES if is_command else ())):
        # `re` compiles each pattern on first use, so a job that never fails does not pay for that.
        text = re.sub(f"({kept})(?:{secret})", rf"\1{MASK}", text, flags=re.IGNORECASE)
    return text
