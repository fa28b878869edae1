//! The fused kernel of neighbouring volume ops.

use std::any::Any;

use feedline_core::seed::Rng;
use feedline_core::{
    Binding, COLLATE, Context, Effort, Fault, Fields, JointKernel, Name, Op, Place, READ, Schema,
};

use super::affine::{Motion, Tracker};
use super::lazy::Volume;

/// What one op does to the volumes of a sample.
pub trait Action: Send + Sync + 'static {
    /// `volumes` are the fields that the op was bound to, in that order.
    fn apply(&self, volumes: &mut [Volume], turn: Turn<'_>) -> Result<(), Fault>;

    /// Adds what its draws say of the work to come.
    fn estimate(&self, _rng: Rng, _effort: &mut Effort) {}

    /// Whether it reads every voxel, so that no later crop can reach the file.
    fn reads_all(&self) -> bool {
        false
    }

    /// What to say of it, given whether the volumes may still be in their files.
    fn explain(&self, _unread: bool) -> Vec<String> {
        Vec::new()
    }
}

/// What an action has beside its volumes.
pub struct Turn<'a> {
    pub rng: Rng,
    pub timer: usize,
    pub cx: &'a mut Context,
    /// The sample's other fields.
    pub fields: &'a mut dyn Fields,
}

struct Target {
    field: usize,
    name: Name,
    channels_last: bool,
}

struct Link {
    name: &'static str,
    place: Place,
    targets: Vec<Target>,
    action: Box<dyn Action>,
    affine: Option<Tracker>,
}

pub struct Chain(Vec<Link>);

impl Chain {
    /// Binds `action` to `fields`, as `schema` describes them before it.
    pub fn bind(
        op: &dyn Op,
        place: Place,
        schema: &Schema,
        fields: &[usize],
        action: impl Action,
    ) -> Binding {
        let target = |&field: &usize| {
            let described = &schema.fields[field];
            Target { field, name: described.name.clone(), channels_last: described.channels_last }
        };
        let (targets, action) = (fields.iter().map(target).collect(), Box::new(action));
        let affine = Tracker::find(schema, fields);
        Binding::Joint(Box::new(Self(vec![Link {
            name: op.name(),
            place,
            targets,
            action,
            affine,
        }])))
    }
}

impl Link {
    /// Applies the action to its volumes, which come from `held` or else from `fields`.
    fn run(
        &self,
        held: &mut Vec<Volume>,
        fields: &mut dyn Fields,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        for Target { field, name, channels_last } in &self.targets {
            let mut volume = match held.iter().position(|volume| volume.field == *field) {
                Some(at) => held.remove(at),
                None => Volume::new(*field, name.clone(), fields.take(*field)?, *channels_last)?,
            };
            volume.motion = Motion::NONE;
            held.push(volume);
        }
        let first = held.len() - self.targets.len();
        cx.enter(self.place.timer);
        self.action.apply(
            &mut held[first..],
            Turn { rng: cx.rng(self.place), timer: self.place.timer, cx, fields },
        )?;
        if let Some(affine) = &self.affine {
            affine.update(&held[first..], fields)?;
        }
        cx.lap(self.place.timer);
        Ok(())
    }
}

impl JointKernel for Chain {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let mut held = Vec::new();
        for link in &self.0 {
            link.run(&mut held, fields, cx).map_err(|fault| fault.in_op(link.name))?;
        }
        // All reading comes before the first claim, so that slow storage holds up no batch.
        cx.enter(READ);
        held.iter_mut().try_for_each(|volume| volume.fetch(cx))?;
        cx.lap(READ);
        cx.enter(COLLATE);
        held.iter().try_for_each(|volume| {
            volume.write(fields.claim(volume.field, volume.dtype(), &volume.shape())?, cx)
        })
    }

    fn absorb(&mut self, mut next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        match (&mut *next as &mut dyn Any).downcast_mut::<Chain>() {
            Some(chain) => self.0.append(&mut chain.0),
            None => return Some(next),
        }
        None
    }

    fn explain(&self) -> Vec<String> {
        let unread = self.0.iter().take_while(|link| !link.action.reads_all()).count();
        let notes =
            self.0.iter().enumerate().flat_map(|(at, link)| link.action.explain(at < unread));
        notes.chain(["crops, flips, casts and intensity: one last pass".into()]).collect()
    }

    fn estimate(&self, cx: &Context, effort: &mut Effort) {
        self.0.iter().for_each(|link| link.action.estimate(cx.rng(link.place), effort));
    }
}
