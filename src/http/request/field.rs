//! Request fields, which keys and conditions both read.
//!
//! A field can have several values, since a parameter can be repeated and routers read a path in different
//! ways. The application may use any of them, so a rule considers all.

use std::borrow::Cow;
use std::fmt;

use ::http::HeaderName;
use ::http::header::{AUTHORIZATION, COOKIE, HOST, PROXY_AUTHORIZATION};
use percent_encoding::percent_decode;

use super::attributes::Attributes;
use super::client_ip::{ClientIpResolver, format_address};
use super::head::RequestHead;
use crate::http::paths::routes::RouteMatch;
use crate::rate::text::{get_excerpt, normalize_choice};

const FORMS: &str =
    "ip, host, header:NAME, query:NAME, cookie:NAME, path:CAPTURE and attribute:NAME";

#[derive(Clone, PartialEq)]
pub enum Field {
    Ip,
    Host,
    Header(HeaderName),
    Query(String),
    Cookie(String),
    Path(String),
    Attribute(String),
}

/// A request, as one rule sees it.
#[derive(Clone, Copy)]
pub struct RuleRequest<'a> {
    pub head: &'a RequestHead<'a>,
    pub resolver: &'a ClientIpResolver,
    /// The rule's patterns that have matched.
    pub matches: &'a [RouteMatch<'a>],
}

pub fn parse_header_name(name: &str) -> Result<HeaderName, String> {
    name.trim().parse().map_err(|_| format!("{:?} is not a header name", get_excerpt(name)))
}

/// Without user information, the port or a final dot, and in lower case.
fn normalize_host(authority: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    let host = &authority[memchr::memrchr(b'@', &authority).map_or(0, |index| index + 1)..];
    let length = match host {
        [b'[', ..] => memchr::memchr(b']', host).map(|index| index + 1),
        _ => memchr::memchr(b':', host),
    };
    let host = &host[..length.unwrap_or(host.len())];
    let host = &host[..host.iter().rposition(|byte| *byte != b'.').map_or(0, |index| index + 1)];
    match host.len() == authority.len() && !host.iter().any(u8::is_ascii_uppercase) {
        true => authority,
        false => host.to_ascii_lowercase().into(),
    }
}

fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

impl Field {
    pub fn parse_field(text: &str) -> Result<Self, String> {
        let (kind, name) =
            text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
        Ok(match (normalize_choice(kind).as_str(), name) {
            ("query" | "cookie" | "attribute", Some(name)) if name.contains(['=', '|']) => {
                return Err(format!(
                    "the field {:?} must be one name; write several as a list, and a value under `match`",
                    get_excerpt(text)
                ));
            }
            ("ip", None) => Self::Ip,
            ("host", None) => Self::Host,
            // HTTP/2 has no such header.
            ("header", Some(name)) if name.eq_ignore_ascii_case("host") => Self::Host,
            ("header", Some(name)) => Self::Header(parse_header_name(name)?),
            ("query", Some(name)) if !name.is_empty() => Self::Query(name.to_ascii_lowercase()),
            ("cookie", Some(name)) if !name.is_empty() => Self::Cookie(name.to_ascii_lowercase()),
            ("path", Some(name)) if !name.is_empty() => {
                Self::Path(name.trim_matches(['{', '}']).into())
            }
            ("attribute", Some(name)) if !name.is_empty() => {
                Self::Attribute(name.to_ascii_lowercase())
            }
            _ => return Err(format!("the field {:?} is none of {FORMS}", get_excerpt(text))),
        })
    }

    /// Whether a client's credentials may be in it.
    pub fn may_be_secret(&self) -> bool {
        matches!(self, Self::Header(_) | Self::Query(_) | Self::Cookie(_))
    }

    /// The one spelling of a value, from a request or from the settings.
    #[inline]
    pub fn normalize_value<'a>(&self, value: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        let value = match value {
            Cow::Borrowed(value) => Cow::Borrowed(value.trim_ascii()),
            Cow::Owned(value) => Cow::Owned(value.trim_ascii().to_vec()),
        };
        match self {
            Self::Host => normalize_host(value),
            // The scheme is case-insensitive, and any white space may follow it.
            Self::Header(name) if name == AUTHORIZATION || name == PROXY_AUTHORIZATION => {
                let Some(index) = value.iter().position(u8::is_ascii_whitespace) else {
                    return value;
                };
                let mut scheme = value[..index].to_ascii_lowercase();
                scheme[0].make_ascii_uppercase();
                [&scheme, &b" "[..], value[index..].trim_ascii()].concat().into()
            }
            _ => value,
        }
    }

    /// Visits each value, which may be blank.
    #[inline]
    pub fn visit_values<'a>(&self, request: RuleRequest<'a>, mut visit: impl FnMut(Cow<'a, [u8]>)) {
        let (head, mut visit) = (request.head, |value| visit(self.normalize_value(value)));
        let iter_lines = |name| head.headers.get_all(name).into_iter().map(|line| line.as_bytes());
        match self {
            Self::Ip => {
                let address = request.resolver.find_key(head);
                address
                    .into_iter()
                    .for_each(|bits| visit(format_address(bits).into_bytes().into()));
            }
            Self::Host => {
                let authorities =
                    head.get_authority().map(str::as_bytes).into_iter().chain(iter_lines(&HOST));
                authorities.for_each(|authority| visit(authority.into()));
            }
            Self::Header(name) => iter_lines(name).for_each(|line| visit(line.into())),
            Self::Query(name) => {
                let pairs = form_urlencoded::parse(head.get_query().as_bytes());
                let values = pairs.filter(|(other, _)| other.eq_ignore_ascii_case(name));
                values.for_each(|(_, value)| visit(into_bytes(value)));
            }
            Self::Cookie(name) => {
                let decode = |text: &str| percent_decode(text.as_bytes()).collect::<Vec<_>>();
                for line in iter_lines(&COOKIE) {
                    for cookie in
                        cookie::Cookie::split_parse(String::from_utf8_lossy(line)).flatten()
                    {
                        if decode(cookie.name()).eq_ignore_ascii_case(name.as_bytes()) {
                            let value = decode(cookie.value());
                            let unquoted =
                                value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
                            visit(unquoted.unwrap_or(&value).to_vec().into());
                        }
                    }
                }
            }
            Self::Path(name) => {
                request
                    .matches
                    .iter()
                    .filter_map(|matched| matched.find_capture(name))
                    .for_each(visit);
            }
            Self::Attribute(name) => {
                let value = head.extensions.get::<Attributes>().and_then(|all| all.get(name));
                value.into_iter().for_each(|value| visit(value.as_bytes().into()));
            }
        }
    }
}

/// An unnamed rule's identity has this text, so it is part of the stored format.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Host => f.write_str("header:host"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Path(name) => write!(f, "path:{name}"),
            Self::Attribute(name) => write!(f, "attribute:{name}"),
        }
    }
}
