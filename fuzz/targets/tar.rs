//! Gives libFuzzer the target of this name.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| feedline_fuzz::run("tar", input));
