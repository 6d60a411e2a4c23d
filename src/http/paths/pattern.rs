//! Ant-style path patterns, all matched in one pass over a path's segments.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::capture::Capture;
use super::regexes::Regexes;

const MAX_PATTERN_BYTES: usize = 1_024;

/// The numbers that the matching patterns were added with.
pub type Matches = SmallVec<[u32; 8]>;

#[derive(Clone, PartialEq)]
enum Segment {
    Literal(String),
    /// `*`
    Any,
    /// `{id}`: like `*`, but not the emptiness after a final slash.
    Capture,
    /// `**`
    Many,
    Regex(String),
}

/// A parsed pattern.
#[derive(Clone)]
pub struct Pattern {
    segments: Vec<Segment>,
    pub captures: Vec<Capture>,
}

impl Pattern {
    pub fn parse_pattern(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.is_empty() || text.len() > MAX_PATTERN_BYTES {
            return Err("a pattern has 1 to 1,024 bytes; \"/**\" matches every path".into());
        }
        if text.contains("://") {
            return Err("a pattern is a path, with no scheme or host".into());
        }
        check_foreign_syntax(text)?;
        let (mut segments, mut texts) = (Vec::new(), Vec::new());
        let mut rest = text.trim_start_matches('/');
        while !rest.is_empty() {
            let (segment, after) = rest.split_at(find_unbraced(rest, '/')?.unwrap_or(rest.len()));
            rest = after.trim_start_matches('/');
            texts.push(segment);
            match segment {
                "**" => segments.push(Segment::Many),
                "*" => segments.push(Segment::Any),
                _ if segment.starts_with("{*") && segment.ends_with('}') && rest.is_empty() => {
                    segments.extend([Segment::Capture, Segment::Many]);
                }
                _ if segment.starts_with(':') => {
                    return Err(format!("write {{{}}} for {segment}", &segment[1..]));
                }
                _ => segments.push(parse_segment(segment)?),
            }
        }
        if segments.is_empty() {
            segments.push(Segment::Literal(String::new()));
        }
        Ok(Self { segments, captures: Capture::list_captures(&texts) })
    }

    pub fn matches_everything(&self) -> bool {
        self.segments == [Segment::Many]
    }

    /// The same pattern with its escapes decoded, for the decoded variant of a path.
    pub fn to_decoded(&self) -> Self {
        let decode = |segment: &Segment| match segment {
            Segment::Literal(text) => {
                Segment::Literal(super::variants::decode_within_segments(text))
            }
            other => other.clone(),
        };
        Self { segments: self.segments.iter().map(decode).collect(), captures: Vec::new() }
    }

    pub fn with_final_slash(mut self) -> Self {
        self.segments.push(Segment::Literal(String::new()));
        self
    }
}

/// Refuses a regular expression, a list or a query, which would match nothing here.
fn check_foreign_syntax(text: &str) -> Result<(), String> {
    let path = text.trim_start_matches(['^', '~', '=', ' ']).trim_end_matches('$');
    let is_wildcard = |segment: &str| matches!(segment, ".*" | ".+" | "(.*)" | "(.+)" | ".*?");
    let is_regex = |segment: &str| {
        let has_class =
            ["\\d", "\\w", "\\.", "]+", "]*"].iter().any(|class| segment.contains(class));
        !segment.contains('{') && (has_class || segment.contains('(') && segment.contains('|'))
    };
    let segments = || path.split('/').filter(|segment| !segment.is_empty());
    if path.len() < text.len()
        || segments().any(|segment| is_wildcard(segment) || is_regex(segment))
            && !path.contains("[^/]")
        || path.contains("/[^/]")
    {
        let convert = |segment: &str| match segment {
            _ if is_wildcard(segment) => "/**".to_owned(),
            _ if is_regex(segment) => format!("/{{name:{segment}}}"),
            _ => format!("/{}", segment.replace(".*", "*")),
        };
        let suggestion: String = path
            .replace("/[^/]+", "/*")
            .replace("/[^/]*", "/*")
            .split('/')
            .filter(|segment| !segment.is_empty())
            .map(convert)
            .collect();
        return Err(format!(
            "a pattern is not a regular expression; write {:?}",
            if suggestion.is_empty() { "/**" } else { &suggestion }
        ));
    }
    if !text.contains('{') && [", ", " /", ",/"].iter().any(|separator| text.contains(separator)) {
        return Err("a pattern is one path, with any method before it; write several as a list, as in [\"/a\", \"POST /b\"]".into());
    }
    if !text.contains('{') && text.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
        return Err("a pattern has no query; \"?\" matches one character of the path".into());
    }
    Ok(())
}

/// Where `end` first stands outside any braces.
fn find_unbraced(text: &str, end: char) -> Result<Option<usize>, String> {
    let (mut depth, mut escaped) = (0, false);
    for (index, character) in text.char_indices() {
        match character {
            _ if std::mem::take(&mut escaped) => {}
            _ if character == end && depth == 0 => return Ok(Some(index)),
            '\\' => escaped = true,
            '{' => depth += 1,
            '}' if depth == 0 => return Err("a \"}\" has no \"{\"".into()),
            '}' => depth -= 1,
            _ => {}
        }
    }
    if depth == 0 { Ok(None) } else { Err("a \"{\" is not closed".into()) }
}

fn parse_segment(text: &str) -> Result<Segment, String> {
    if !text.contains(['*', '?', '{']) {
        return Ok(Segment::Literal(text.into()));
    }
    let (mut source, mut rest) = (String::new(), text);
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        match character {
            '*' if rest.starts_with('*') => {
                return Err("\"**\" must be a whole segment, as in /api/**".into());
            }
            '*' => source.push_str(".*"),
            '?' => source.push('.'),
            '{' => {
                let end = find_unbraced(rest, '}')?.ok_or("a \"{\" is not closed")?;
                match rest[..end].split_once(':') {
                    _ if rest.starts_with('*') => {
                        return Err("{*rest} must be the whole last segment".into());
                    }
                    _ if end == 0 => return Err("a capture needs a name, as in {id}".into()),
                    Some((_, regex)) => {
                        Regexes::new(&[regex])?;
                        source.push_str(&format!("(?:{regex})"));
                    }
                    None if text.len() == end + 2 => return Ok(Segment::Capture),
                    None => source.push_str(".*"),
                }
                rest = &rest[end + 1..];
            }
            _ => source.push_str(&regex_syntax::escape(character.encode_utf8(&mut [0; 4]))),
        }
    }
    Ok(Segment::Regex(format!(r"(?s)\A{source}\z")))
}

/// A trie of segments. Matching keeps the set of nodes that the path so far can reach, so it never
/// backtracks, and rules that the path does not lead to cost nothing.
pub struct Patterns {
    nodes: Vec<Node>,
}

#[derive(Default)]
struct Node {
    literals: HashMap<String, usize, crate::KeyHasher>,
    any: Option<usize>,
    capture: Option<usize>,
    many: Option<usize>,
    /// This node stands for a `**`, and so stays reached.
    repeats: bool,
    regexes: Vec<(String, usize)>,
    compiled: Option<Box<Regexes>>,
    ends: Vec<u32>,
}

type ActiveNodes = SmallVec<[usize; 8]>;

impl Patterns {
    pub fn new(patterns: impl IntoIterator<Item = (Pattern, u32)>) -> Result<Self, String> {
        let mut nodes = vec![Node::default()];
        for (Pattern { segments, .. }, number) in patterns {
            let mut current = 0;
            for segment in segments {
                let (new, repeats, node) =
                    (nodes.len(), segment == Segment::Many, &mut nodes[current]);
                current = match segment {
                    Segment::Literal(text) => *node.literals.entry(text).or_insert(new),
                    Segment::Any => *node.any.get_or_insert(new),
                    Segment::Capture => *node.capture.get_or_insert(new),
                    Segment::Many => *node.many.get_or_insert(new),
                    Segment::Regex(source) => {
                        match node.regexes.iter().find(|(known, _)| *known == source) {
                            Some((_, child)) => *child,
                            None => {
                                node.regexes.push((source, new));
                                new
                            }
                        }
                    }
                };
                if current == new {
                    nodes.push(Node { repeats, ..Node::default() });
                }
            }
            if nodes[current].ends.last() != Some(&number) {
                nodes[current].ends.push(number);
            }
        }
        for node in nodes.iter_mut().filter(|node| !node.regexes.is_empty()) {
            let sources: Vec<_> = node.regexes.iter().map(|(source, _)| source).collect();
            node.compiled = Some(Box::new(Regexes::new(&sources)?));
        }
        Ok(Self { nodes })
    }

    #[inline]
    fn enter_node(&self, mut next: Option<usize>, reached: &mut ActiveNodes) {
        while let Some(node) =
            next.filter(|node| !(self.nodes[*node].repeats && reached.contains(node)))
        {
            reached.push(node);
            next = self.nodes[node].many;
        }
    }

    /// Appends the number of each pattern that matches, possibly more than once.
    pub fn find_matches(&self, path: &str, matches: &mut Matches) {
        let (mut reached, mut next) = (&mut ActiveNodes::new(), &mut ActiveNodes::new());
        self.enter_node(Some(0), reached);
        let mut rest = Some(path.strip_prefix('/').unwrap_or(path));
        while let Some(text) = rest.filter(|_| !reached.is_empty()) {
            let slash = text.bytes().position(|byte| byte == b'/');
            let segment = &text[..slash.unwrap_or(text.len())];
            rest = slash.map(|slash| &text[slash + 1..]);
            for &index in reached.iter() {
                let node = &self.nodes[index];
                self.enter_node(node.repeats.then_some(index), next);
                self.enter_node(node.literals.get(segment).copied(), next);
                self.enter_node(node.any, next);
                self.enter_node(node.capture.filter(|_| !text.is_empty()), next);
                if let Some(regexes) = &node.compiled {
                    regexes.for_each_match(segment, |regex| {
                        self.enter_node(Some(node.regexes[regex].1), next)
                    });
                }
            }
            reached.clear();
            std::mem::swap(&mut reached, &mut next);
        }
        reached.iter().for_each(|&node| matches.extend_from_slice(&self.nodes[node].ends));
    }
}
