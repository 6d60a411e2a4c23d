//! Which rules a path matches.

pub mod capture;
pub mod pattern;
pub mod regexes;
pub mod routes;
pub mod variants;
