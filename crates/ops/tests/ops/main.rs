//! Tests of the ops that need neither a loader nor a Python reference.

mod audio;
mod custom;
mod images;
mod run;
