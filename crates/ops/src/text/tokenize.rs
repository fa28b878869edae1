//! The Tokenize op.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use feedline_core::{
    Binding, Context, DType, Error, Fault, Field, Fields, JointKernel, Kind, Place, Result, Schema,
    Value,
};
use tokenizers::{PostProcessor, TruncationDirection};

use super::loading::{Loaded, load};
use crate::define::{Behaviour, define_op, ensure};
use crate::fields::find_field;

define_op! {
    /// Turns a string, or bytes in UTF-8, into the int64 ids that Hugging Face's tokenizers gives.
    ///
    /// The file's own padding and truncation are not used. Bytes that are no UTF-8 are a bad sample.
    Tokenize(
        /// The path of a `tokenizer.json`, or of its folder.
        #[schemars(extend("format" = "path"))]
        tokenizer: String,
    ) {
        /// Whether the tokenizer adds its own, such as `[CLS]`.
        add_special_tokens: bool = true,
        /// A token to put after each text, such as `"<|endoftext|>"`.
        eos: Option<String> = None,
        /// The most tokens, special ones included. A text that loses its end is counted as
        /// `texts_truncated` in the loader's statistics.
        max_length: Option<u32> = None,
        /// The field to change in place. By default `text` or the only string, which becomes `input_ids`.
        field: Option<String> = None,
    }
}

struct Encoder {
    loaded: Arc<Loaded>,
    field: usize,
    adds_special: bool,
    eos: Option<u32>,
    /// The most tokens of the text itself.
    room: usize,
}

impl Tokenize {
    fn encoder(&self, field: usize) -> Result<Encoder> {
        let loaded = load(&self.tokenizer)?;
        let id_of = |token: &str| {
            let missing = || Error::Argument(format!("the tokenizer has no token {token:?}"));
            loaded.tokenizer.token_to_id(token).ok_or_else(missing)
        };
        let eos = self.eos.as_deref().map(id_of).transpose()?;
        let processor = loaded.tokenizer.get_post_processor().filter(|_| self.add_special_tokens);
        let added = processor.map_or(0, |own| own.added_tokens(false)) + usize::from(eos.is_some());
        let most = self.max_length.map_or(usize::MAX, |most| most as usize);
        ensure(most > added, || {
            format!("max_length must be above the {added} special tokens, not {most}")
        })?;
        Ok(Encoder {
            loaded,
            field,
            adds_special: self.add_special_tokens,
            eos,
            room: most - added,
        })
    }
}

impl Behaviour for Tokenize {
    fn results_version(&self) -> u32 {
        load(&self.tokenizer).map_or(0, |loaded| loaded.hash as u32).wrapping_add(Self::VERSION)
    }

    fn check(&self) -> Result<()> {
        self.encoder(0).map(drop)
    }

    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = find_field(schema, self.field.as_deref(), &["text", "txt"], |field| {
            field.kind == Kind::Text
        })?;
        let old = &schema.fields[field];
        ensure(matches!(old.kind, Kind::Text | Kind::Bytes | Kind::Unknown), || {
            format!("it needs a string, but {:?} is {}", old.name, old.type_name())
        })?;
        ensure(self.field.is_some() || schema.position("input_ids").is_none(), || {
            format!("its result would replace \"input_ids\"; pass field={:?}", old.name)
        })?;
        let name = if self.field.is_some() { old.name.clone() } else { "input_ids".into() };
        schema.fields[field] = Field::ragged(name, Kind::Tokens, DType::I64, &[None]);
        Ok(Binding::Joint(Box::new(self.encoder(field)?)))
    }
}

impl JointKernel for Encoder {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let (value, tokenizer) = (fields.take(self.field)?, &self.loaded.tokenizer);
        let text = match &value {
            Value::Text(text) => text,
            Value::Bytes(bytes) => str::from_utf8(bytes).map_err(|error| {
                Fault::bad_data(format!(
                    "the text is no UTF-8 from byte {} on",
                    error.valid_up_to()
                ))
            })?,
            _ => return Err(Fault::bad_data("it has no text")),
        };
        let failed = |error: tokenizers::Error| Fault::bad_data(error.to_string());
        let mut encoding = tokenizer.encode_fast(text, false).map_err(failed)?;
        if self.room < u32::MAX as usize {
            cx.meter.count("texts_truncated", (encoding.len() > self.room).into());
            encoding.truncate(self.room, 0, TruncationDirection::Right);
            encoding.take_overflowing();
        }
        if self.adds_special {
            encoding = tokenizer.post_process(encoding, None, true).map_err(failed)?;
        }
        let len = encoding.len() + usize::from(self.eos.is_some());
        let output = fields.claim(self.field, DType::I64, &[len])?;
        if len > 0 {
            let ids = encoding.get_ids().iter().chain(&self.eos);
            cast_slice_mut::<_, i64>(output)
                .iter_mut()
                .zip(ids)
                .for_each(|(to, &id)| *to = id.into());
        }
        Ok(())
    }
}
