//! What a request must have for a rule to apply. Where it is ambiguous, the rule applies.

use ::http::header::CONTENT_TYPE;
use ipnet::IpNet;

use super::client_ip::{contains_address, parse_network};
use super::field::{Field, RuleRequest};
use super::head::Extractor;
use crate::rate::text::get_excerpt;

pub enum Condition {
    /// Some value is one of these, in any letter case.
    Equals(Field, Vec<Vec<u8>>),
    InNetworks(Vec<IpNet>),
    Present(Field),
    /// No value is other than blank.
    Absent(Field),
    Custom(Extractor<bool>),
}

impl Condition {
    pub fn from_values(field: Field, values: &[&str]) -> Result<Self, String> {
        let parse = |text: &&str| {
            parse_network(text).ok_or_else(|| {
                format!(
                    "match: the ip {:?} is not an address or a network, such as 10.0.0.0/8",
                    get_excerpt(text)
                )
            })
        };
        if field == Field::Ip {
            return values.iter().map(parse).collect::<Result<_, _>>().map(Self::InNetworks);
        }
        let values = values
            .iter()
            .map(|value| field.normalize_value(value.as_bytes().into()).into_owned())
            .collect();
        Ok(Self::Equals(field, values))
    }

    pub fn get_field(&self) -> Option<&Field> {
        match self {
            Self::Equals(field, _) | Self::Present(field) | Self::Absent(field) => Some(field),
            Self::InNetworks(_) | Self::Custom(_) => None,
        }
    }

    pub fn is_met(&self, request: RuleRequest<'_>) -> bool {
        let has_value = |field: &Field, accepts: &dyn Fn(&[u8]) -> bool| {
            let mut is_found = false;
            field.visit_values(request, |value| is_found |= accepts(&value));
            is_found
        };
        match self {
            Self::Equals(field, expected) => has_value(field, &|value| {
                let is_expected =
                    |value: &[u8]| expected.iter().any(|other| other.eq_ignore_ascii_case(value));
                let media_type =
                    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii();
                is_expected(value)
                    || matches!(field, Field::Header(name) if name == CONTENT_TYPE)
                        && is_expected(media_type)
            }),
            Self::InNetworks(networks) => {
                let client = request.resolver.find_client(request.head);
                client.is_none_or(|client| contains_address(networks, client.address))
            }
            Self::Present(field) => has_value(field, &|_| true),
            Self::Absent(field) => !has_value(field, &|value| !value.is_empty()),
            Self::Custom(accepts) => accepts(request.head),
        }
    }
}
