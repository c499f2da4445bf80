//! Made-up clicks for a new plugin. A user likes one kind of item, and has looked at some before.

use gradhive_core::random::{Purpose, Rng};

const KINDS: usize = 8;
const ITEMS_OF_A_KIND: usize = 25;
const USERS: usize = 200;

pub(super) fn clicks(rows: u32, seed: u64) -> String {
    let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
    let item_of = |kind: usize, rng: &mut Rng| kind + KINDS * rng.below(ITEMS_OF_A_KIND);
    let mut text = "user_id,item_id,history,price,clicked\n".to_owned();
    for _ in 0..rows {
        let user = rng.below(USERS);
        let liked = user % KINDS;
        let seen = (0..=rng.below(5)).map(|_| format!("i{}", item_of(liked, &mut rng)));
        let history = Vec::from_iter(seen).join("|");
        let shown = if rng.unit() < 0.4 { liked } else { rng.below(KINDS) };
        let (item, price) = (item_of(shown, &mut rng), 5.0 + 95.0 * rng.unit());
        let chance = if shown == liked { 1.0 } else { 0.05 } * (1.0 - price / 250.0);
        text +=
            &format!("u{user},i{item},{history},{price:.2},{}\n", u8::from(rng.unit() < chance));
    }
    text
}
