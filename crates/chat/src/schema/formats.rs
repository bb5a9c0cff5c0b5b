//! The patterns of the string formats that are enforced.

const DATE: &str =
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const CLOCK: &str = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?";
const ZONE: &str = r"([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const LABEL: &str = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?";
const MAIL_WORD: &str = r"[\w!#$%&'*+/=?^`{|}~-]+";
const URI_CHARACTER: &str = r"([\w.~!$&'()*+,;=:@/?-]|%[\dA-Fa-f]{2})";
const HEX: &str = r"[\dA-Fa-f]";

/// The pattern of a `format`, or `None` for one that is not enforced. Unless `strict`, a time needs
/// no zone and the seconds of a duration may have a fraction, as in pydantic and zod.
pub(crate) fn pattern(name: &str, strict: bool) -> Option<String> {
    let body = match name {
        "date" => DATE.into(),
        "time" if strict => format!("{CLOCK}{ZONE}"),
        "time" => format!("{CLOCK}{ZONE}?"),
        "date-time" => format!("{DATE}[Tt]{CLOCK}{ZONE}"),
        "duration" => duration(if strict { r"\d+S" } else { r"\d+(\.\d+)?S" }),
        "email" => format!(r"{MAIL_WORD}(\.{MAIL_WORD})*@{LABEL}(\.{LABEL})*"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => ipv6(),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => {
            let address = format!(r"//\[({})\]", ipv6());
            format!(r"[A-Za-z][A-Za-z\d+.-]*:({address})?{URI_CHARACTER}*(#{URI_CHARACTER}*)?")
        }
        _ => return None,
    };
    Some(format!("^({body})$"))
}

fn duration(seconds: &str) -> String {
    let time = format!(r"T(\d+H(\d+M)?({seconds})?|\d+M({seconds})?|{seconds})");
    format!(r"P(\d+W|{time}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({time})?)")
}

/// Eight groups, or at most seven around a `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut forms = vec![format!("{group}(:{group}){{7}}")];
    for before in 0..=7 {
        let after = match 7 - before {
            0 => String::new(),
            room => format!("({group}(:{group}){{0,{}}})?", room - 1),
        };
        forms.push(format!("{}::{after}", vec![group.as_str(); before].join(":")));
    }
    forms.join("|")
}
