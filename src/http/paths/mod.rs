//! Which rules a path matches.

pub mod pattern;
pub mod regexes;
pub mod variants;
