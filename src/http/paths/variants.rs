//! The ways in which routers and normalisers may read one path.

use percent_encoding::percent_decode_str;

/// The most bytes that the variants of one path may take together.
const MAX_VARIANT_BYTES: usize = 256 << 10;

/// A router may apply any of these. Slashes come twice because the order matters around dots.
const STEPS: [fn(&str) -> String; 7] = [
    decode_within_segments,
    decode_slashes,
    drop_parameters,
    merge_slashes,
    resolve_dots,
    merge_slashes,
    trim_final_slash,
];

pub struct Variant {
    pub path: String,
    pub is_decoded: bool,
}

/// Whether the path has only one variant.
#[inline]
pub fn is_plain(path: &str) -> bool {
    let (mut is_irregular, mut after_slash) = (false, false);
    for byte in path.bytes() {
        is_irregular |=
            (byte == b'%') | (byte == b';') | (after_slash & ((byte == b'/') | (byte == b'.')));
        after_slash = byte == b'/';
    }
    !is_irregular && (!after_slash || path.len() == 1)
}

/// Every variant, the raw one included; or `None` if they are over the budget.
pub fn collect_variants(path: &str) -> Option<Vec<Variant>> {
    let (mut variants, mut bytes) =
        (vec![Variant { path: path.to_owned(), is_decoded: false }], path.len());
    for (step_index, step) in STEPS.iter().enumerate() {
        for index in 0..variants.len() {
            let (path, is_decoded) =
                (step(&variants[index].path), variants[index].is_decoded || step_index == 0);
            if variants.iter().all(|variant| variant.path != path) {
                bytes += path.len();
                if bytes > MAX_VARIANT_BYTES {
                    return None;
                }
                variants.push(Variant { path, is_decoded });
            }
        }
    }
    Some(variants)
}

/// Decodes as a router that splits first does: an escaped slash does not start a segment.
pub fn decode_within_segments(path: &str) -> String {
    let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().replace('/', "%2F");
    path.split('/').map(decode).collect::<Vec<_>>().join("/")
}

pub fn decode_slashes(path: &str) -> String {
    path.replace("%2F", "/").replace("%2f", "/")
}

fn drop_parameters(path: &str) -> String {
    path.split('/')
        .map(|segment| segment.split_once(';').map_or(segment, |(name, _)| name))
        .collect::<Vec<_>>()
        .join("/")
}

fn merge_slashes(path: &str) -> String {
    let mut characters: Vec<char> = path.chars().collect();
    characters.dedup_by(|a, b| *a == '/' && *b == '/');
    characters.into_iter().collect()
}

fn resolve_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            ".." if kept.len() > 1 => drop(kept.pop()),
            "." | ".." => {}
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    kept.join("/")
}

fn trim_final_slash(path: &str) -> String {
    match path.trim_end_matches('/') {
        "" => "/".into(),
        trimmed => trimmed.into(),
    }
}
