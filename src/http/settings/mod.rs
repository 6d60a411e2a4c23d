//! Rules as the user describes them, in code or in a file.

pub mod builder;
pub mod config;
pub mod rule;
pub mod validation;
