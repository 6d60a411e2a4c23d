//! What a request is counted by: everybody, an address, or text.
//!
//! The text of several fields is their values with `|` between them, and with `%` and `|` percent-encoded. So
//! moving text from one field to the next makes another key only as a change of either would.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::client_ip::{ClientIpResolver, format_address};
use super::field::{Field, RuleRequest};
use super::head::Extractor;

/// A request whose repeated fields give more keys than this under one rule is refused.
const MAX_KEY_COUNT: usize = 16;

pub const MAX_FIELD_COUNT: usize = 8;

pub enum KeySource {
    Global,
    Ip,
    Fields(Vec<Field>),
    Custom(Extractor<Option<String>>),
}

#[derive(Clone, Copy)]
pub enum KeyValue<'a> {
    Everybody,
    Address(u128),
    Text(&'a [u8]),
}

#[derive(Clone, Copy)]
pub enum KeyError {
    MissingPeer,
    TooManyValues,
}

type JoinedText = SmallVec<[u8; 128]>;
type Values<'a> = SmallVec<[Cow<'a, [u8]>; 1]>;

impl KeyValue<'_> {
    pub fn to_text(self) -> String {
        match self {
            Self::Everybody => String::new(),
            Self::Address(bits) => format_address(bits),
            Self::Text(text) => String::from_utf8_lossy(text).into(),
        }
    }
}

/// The distinct values that are not blank.
#[inline]
fn collect_values<'a>(field: &Field, request: RuleRequest<'a>, values: &mut Values<'a>) {
    field.visit_values(request, |value| {
        if !value.is_empty() && values.len() <= MAX_KEY_COUNT && !values.contains(&value) {
            values.push(value);
        }
    });
}

#[inline]
fn append_escaped(text: &mut JoinedText, value: &[u8]) {
    let mut start = 0;
    for index in memchr::memchr2_iter(b'%', b'|', value) {
        text.extend_from_slice(&value[start..index]);
        text.extend_from_slice(if value[index] == b'%' { b"%25" } else { b"%7C" });
        start = index + 1;
    }
    text.extend_from_slice(&value[start..]);
}

/// Visits each combination of the fields' values. The address stands in for a field that the request lacks.
fn visit_joined(
    fields: &[Field],
    request: RuleRequest<'_>,
    visit: &mut dyn FnMut(KeyValue<'_>),
) -> Result<(), KeyError> {
    // Each distinct value of each field in turn, after a `|`. So if every field has one, this is the key.
    let (mut text, mut bounds) =
        (JoinedText::new(), SmallVec::<[usize; MAX_FIELD_COUNT + 1]>::new());
    let (mut value_counts, mut key_count) = ([0; MAX_FIELD_COUNT], 1);
    bounds.push(0);
    for (field, value_count) in fields.iter().zip(&mut value_counts) {
        let first_index = bounds.len() - 1;
        field.visit_values(request, |value| {
            if !value.is_empty() && *value_count <= MAX_KEY_COUNT {
                let start = text.len();
                text.push(b'|');
                append_escaped(&mut text, &value);
                if bounds[first_index..]
                    .windows(2)
                    .any(|pair| text[pair[0]..pair[1]] == text[start..])
                {
                    return text.truncate(start);
                }
                bounds.push(text.len());
                *value_count += 1;
            }
        });
        if *value_count == 0 {
            text.push(b'|');
            // A pattern without the capture is the operator's choice, not the client's.
            if !matches!(field, Field::Path(_)) {
                let bits = request.resolver.find_key(request.head).ok_or(KeyError::MissingPeer)?;
                text.extend(format!("%ip-{}", format_address(bits)).bytes());
            }
            bounds.push(text.len());
            *value_count = 1;
        }
        key_count *= *value_count;
        if key_count > MAX_KEY_COUNT {
            return Err(KeyError::TooManyValues);
        }
    }
    if key_count == 1 {
        visit(KeyValue::Text(&text[1..]));
        return Ok(());
    }
    for mut combination in 0..key_count {
        let (mut key, mut first_index) = (JoinedText::new(), 0);
        for value_count in &value_counts[..fields.len()] {
            let index = first_index + combination % value_count;
            key.extend_from_slice(&text[bounds[index]..bounds[index + 1]]);
            (combination, first_index) = (combination / value_count, first_index + value_count);
        }
        visit(KeyValue::Text(&key[1..]));
    }
    Ok(())
}

impl KeySource {
    pub fn get_fields(&self) -> &[Field] {
        if let Self::Fields(fields) = self { fields } else { &[] }
    }

    /// Whether keys may be kept as text, for an operator to read.
    pub fn has_public_text(&self) -> bool {
        matches!(self, Self::Fields(fields) if !fields.iter().any(Field::may_be_secret))
    }

    /// Visits each of the request's keys. One that lacks the text is counted by its address.
    #[inline(always)]
    pub fn visit_keys(
        &self,
        request: RuleRequest<'_>,
        mut visit: impl FnMut(KeyValue<'_>),
    ) -> Result<(), KeyError> {
        let value = match self {
            Self::Global => KeyValue::Everybody,
            Self::Fields(_) | Self::Custom(_) if self.visit_texts(request, &mut visit)? => {
                return Ok(());
            }
            _ => KeyValue::Address(
                request.resolver.find_key(request.head).ok_or(KeyError::MissingPeer)?,
            ),
        };
        visit(value);
        Ok(())
    }

    /// Returns whether there is any.
    fn visit_texts(
        &self,
        request: RuleRequest<'_>,
        visit: &mut dyn FnMut(KeyValue<'_>),
    ) -> Result<bool, KeyError> {
        let mut values = Values::new();
        match (self, self.get_fields()) {
            (Self::Custom(get_key), _) => {
                values.extend(get_key(request.head).map(|text| text.into_bytes().into()))
            }
            (_, [field]) => collect_values(field, request, &mut values),
            (_, fields) => {
                return visit_joined(fields, request, visit).map(|()| true);
            }
        }
        if values.len() > MAX_KEY_COUNT {
            return Err(KeyError::TooManyValues);
        }
        values.iter().for_each(|value| visit(KeyValue::Text(value)));
        Ok(!values.is_empty())
    }

    /// Visits the keys that an operator may mean by `text`: first as text, then as an address.
    pub fn parse_keys(
        &self,
        text: &str,
        resolver: &ClientIpResolver,
        mut visit: impl FnMut(KeyValue<'_>),
    ) {
        match (self, self.get_fields()) {
            (Self::Global, _) => return visit(KeyValue::Everybody),
            (Self::Custom(_), _) => visit(KeyValue::Text(text.as_bytes())),
            (_, []) => {}
            (_, [field]) => {
                let value = field.normalize_value(text.as_bytes().into());
                (!value.is_empty()).then(|| visit(KeyValue::Text(&value)));
            }
            (_, fields) => {
                return parse_joined(fields, text, resolver)
                    .map_or((), |text| visit(KeyValue::Text(&text[1..])));
            }
        }
        resolver.parse_key(text).into_iter().for_each(|bits| visit(KeyValue::Address(bits)));
    }
}

fn parse_joined(fields: &[Field], text: &str, resolver: &ClientIpResolver) -> Option<JoinedText> {
    let (parts, mut joined) = (text.split('|').map(str::trim), SmallVec::new());
    (parts.clone().count() == fields.len()).then_some(())?;
    for (field, part) in fields.iter().zip(parts) {
        joined.push(b'|');
        match (field, part.strip_prefix("%ip-")) {
            (_, Some(address)) => joined
                .extend(format!("%ip-{}", format_address(resolver.parse_key(address)?)).bytes()),
            (Field::Ip, _) => joined.extend(format_address(resolver.parse_key(part)?).bytes()),
            _ => append_escaped(
                &mut joined,
                &field.normalize_value(percent_decode(part.as_bytes()).into()),
            ),
        }
    }
    Some(joined)
}
