//! The policies that Cubuk et al. published with AutoAugment (arXiv 1805.09501).

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::space::Augmentation::{self, *};

/// An augmentation, its probability in tenths, and its magnitude from 0 to 9.
pub type Entry = (Augmentation, u8, u8);

/// The dataset that a policy was learnt for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AutoAugmentPolicy {
    /// ImageNet.
    Imagenet,
    /// CIFAR-10.
    Cifar10,
    /// Street View House Numbers.
    Svhn,
}

impl AutoAugmentPolicy {
    pub(super) fn pairs(self) -> &'static [[Entry; 2]] {
        match self {
            Self::Imagenet => &IMAGENET,
            Self::Cifar10 => &CIFAR10,
            Self::Svhn => &SVHN,
        }
    }
}

#[rustfmt::skip]
const IMAGENET: [[Entry; 2]; 25] = [
    [(Posterize, 4, 8), (Rotate, 6, 9)], [(Solarize, 6, 5), (Autocontrast, 6, 0)],
    [(Equalize, 8, 0), (Equalize, 6, 0)], [(Posterize, 6, 7), (Posterize, 6, 6)],
    [(Equalize, 4, 0), (Solarize, 2, 4)], [(Equalize, 4, 0), (Rotate, 8, 8)],
    [(Solarize, 6, 3), (Equalize, 6, 0)], [(Posterize, 8, 5), (Equalize, 10, 0)],
    [(Rotate, 2, 3), (Solarize, 6, 8)], [(Equalize, 6, 0), (Posterize, 4, 6)],
    [(Rotate, 8, 8), (Color, 4, 0)], [(Rotate, 4, 9), (Equalize, 6, 0)],
    [(Equalize, 0, 0), (Equalize, 8, 0)], [(Invert, 6, 0), (Equalize, 10, 0)],
    [(Color, 6, 4), (Contrast, 10, 8)], [(Rotate, 8, 8), (Color, 10, 2)],
    [(Color, 8, 8), (Solarize, 8, 7)], [(Sharpness, 4, 7), (Invert, 6, 0)],
    [(ShearX, 6, 5), (Equalize, 10, 0)], [(Color, 4, 0), (Equalize, 6, 0)],
    [(Equalize, 4, 0), (Solarize, 2, 4)], [(Solarize, 6, 5), (Autocontrast, 6, 0)],
    [(Invert, 6, 0), (Equalize, 10, 0)], [(Color, 6, 4), (Contrast, 10, 8)],
    [(Equalize, 8, 0), (Equalize, 6, 0)],
];

#[rustfmt::skip]
const CIFAR10: [[Entry; 2]; 25] = [
    [(Invert, 1, 0), (Contrast, 2, 6)], [(Rotate, 7, 2), (ShiftX, 3, 9)],
    [(Sharpness, 8, 1), (Sharpness, 9, 3)], [(ShearY, 5, 8), (ShiftY, 7, 9)],
    [(Autocontrast, 5, 0), (Equalize, 9, 0)], [(ShearY, 2, 7), (Posterize, 3, 7)],
    [(Color, 4, 3), (Brightness, 6, 7)], [(Sharpness, 3, 9), (Brightness, 7, 9)],
    [(Equalize, 6, 0), (Equalize, 5, 0)], [(Contrast, 6, 7), (Sharpness, 6, 5)],
    [(Color, 7, 7), (ShiftX, 5, 8)], [(Equalize, 3, 0), (Autocontrast, 4, 0)],
    [(ShiftY, 4, 3), (Sharpness, 2, 6)], [(Brightness, 9, 6), (Color, 2, 8)],
    [(Solarize, 5, 2), (Invert, 0, 0)], [(Equalize, 2, 0), (Autocontrast, 6, 0)],
    [(Equalize, 2, 0), (Equalize, 6, 0)], [(Color, 9, 9), (Equalize, 6, 0)],
    [(Autocontrast, 8, 0), (Solarize, 2, 8)], [(Brightness, 1, 3), (Color, 7, 0)],
    [(Solarize, 4, 5), (Autocontrast, 9, 0)], [(ShiftY, 9, 9), (ShiftY, 7, 9)],
    [(Autocontrast, 9, 0), (Solarize, 8, 3)], [(Equalize, 8, 0), (Invert, 1, 0)],
    [(ShiftY, 7, 9), (Autocontrast, 9, 0)],
];

#[rustfmt::skip]
const SVHN: [[Entry; 2]; 25] = [
    [(ShearX, 9, 4), (Invert, 2, 0)], [(ShearY, 9, 8), (Invert, 7, 0)],
    [(Equalize, 6, 0), (Solarize, 6, 6)], [(Invert, 9, 0), (Equalize, 6, 0)],
    [(Equalize, 6, 0), (Rotate, 9, 3)], [(ShearX, 9, 4), (Autocontrast, 8, 0)],
    [(ShearY, 9, 8), (Invert, 4, 0)], [(ShearY, 9, 5), (Solarize, 2, 6)],
    [(Invert, 9, 0), (Autocontrast, 8, 0)], [(Equalize, 6, 0), (Rotate, 9, 3)],
    [(ShearX, 9, 4), (Solarize, 3, 3)], [(ShearY, 8, 8), (Invert, 7, 0)],
    [(Equalize, 9, 0), (ShiftY, 6, 6)], [(Invert, 9, 0), (Equalize, 6, 0)],
    [(Contrast, 3, 3), (Rotate, 8, 4)], [(Invert, 8, 0), (ShiftY, 0, 2)],
    [(ShearY, 7, 6), (Solarize, 4, 8)], [(Invert, 6, 0), (Rotate, 8, 4)],
    [(ShearY, 3, 7), (ShiftX, 9, 3)], [(ShearX, 1, 6), (Invert, 6, 0)],
    [(Solarize, 7, 2), (ShiftY, 6, 7)], [(ShearY, 8, 4), (Invert, 8, 0)],
    [(ShearX, 7, 9), (ShiftY, 8, 3)], [(ShearY, 8, 5), (Autocontrast, 7, 0)],
    [(ShearX, 7, 2), (Invert, 1, 0)],
];
