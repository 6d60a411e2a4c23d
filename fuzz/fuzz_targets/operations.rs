//! Sequences of calls against the reference models.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/it/reference/mod.rs"]
mod reference;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| reference::operations::check_operations(bytes));
