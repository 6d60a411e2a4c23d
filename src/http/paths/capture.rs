//! Reads a named part of a path that has matched its pattern.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

#[derive(Clone, Copy)]
enum Position {
    FromStart(usize),
    FromEnd(usize),
    /// This segment and all after it.
    Rest(usize),
}

#[derive(Clone)]
pub struct Capture {
    pub name: String,
    /// With the lengths of the literal text before and after it in its segment, or else why it has no
    /// certain position.
    location: Result<(Position, [usize; 2]), &'static str>,
}

/// Each name in a segment, with the text before and after its braces.
fn split_captures(segment: &str) -> Vec<(&str, &str, &str)> {
    let (mut captures, mut start, mut depth, mut is_escaped) = (Vec::new(), 0, 0, false);
    for (index, byte) in segment.bytes().enumerate() {
        match (byte, depth) {
            _ if std::mem::take(&mut is_escaped) => {}
            (b'\\', _) => is_escaped = true,
            (b'{', 0) => (start, depth) = (index, 1),
            (b'{', _) => depth += 1,
            (b'}', 1) => {
                let name = segment[start + 1..index].split(':').next().unwrap_or_default();
                captures.push((name, &segment[..start], &segment[index + 1..]));
                depth = 0;
            }
            (b'}', 2..) => depth -= 1,
            _ => {}
        }
    }
    captures
}

impl Capture {
    pub fn list_captures(segments: &[&str]) -> Vec<Self> {
        let is_open = |segment: &&str| *segment == "**" || segment.starts_with("{*");
        let create_capture = |index: usize, (name, before, after): (&str, &str, &str)| {
            let [has_earlier, has_later] = [&segments[..index], &segments[index + 1..]]
                .map(|others| others.iter().any(is_open));
            let position = match (name.starts_with('*'), has_earlier, has_later) {
                _ if [before, after].concat().contains(['*', '?', '{']) => {
                    Err("it shares its segment with another wildcard")
                }
                (true, false, _) => Ok(Position::Rest(index)),
                (false, false, _) => Ok(Position::FromStart(index)),
                (false, true, false) => Ok(Position::FromEnd(segments.len() - 1 - index)),
                _ => Err("a ** before it leaves its position open"),
            };
            let lengths = [before, after].map(|text| percent_decode_str(text).count());
            Self {
                name: name.trim_start_matches('*').trim().into(),
                location: position.map(|position| (position, lengths)),
            }
        };
        let captures = segments.iter().enumerate().flat_map(|(index, segment)| {
            split_captures(segment).into_iter().map(move |capture| create_capture(index, capture))
        });
        captures.collect()
    }

    pub fn check_location(&self) -> Result<(), String> {
        self.location
            .map(drop)
            .map_err(|cause| format!("the capture {{{}}} cannot be read, since {cause}", self.name))
    }

    /// It is percent-decoded once. A path that `is_decoded` has only its slashes left escaped.
    #[inline]
    pub fn find_value<'a>(&self, path: &'a str, is_decoded: bool) -> Option<Cow<'a, [u8]>> {
        let ((position, [before, after]), path) =
            (self.location.ok()?, path.strip_prefix('/').unwrap_or(path).as_bytes());
        let is_slash = |byte: &u8| *byte == b'/';
        let text = match position {
            Position::FromStart(index) => path.split(is_slash).nth(index)?,
            Position::FromEnd(index) => path.rsplit(is_slash).nth(index)?,
            Position::Rest(index) => path.splitn(index + 1, is_slash).nth(index)?,
        };
        let decoded = match is_decoded {
            true => {
                super::variants::decode_slashes(&String::from_utf8_lossy(text)).into_bytes().into()
            }
            false => Cow::from(percent_encoding::percent_decode(text)),
        };
        let range = before..decoded.len().checked_sub(after)?;
        Some(match decoded {
            Cow::Borrowed(text) => text.get(range)?.into(),
            Cow::Owned(text) => text.get(range)?.to_vec().into(),
        })
    }
}
