"""What a learner keeps of its episodes, and the bonuses and draws that follow from it."""
