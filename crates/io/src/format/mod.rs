//! A module for each format.

pub mod arrays;
pub mod idx;
pub mod image_folder;
pub mod image_list;
pub mod indices;
pub mod volumes;
