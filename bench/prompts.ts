// Requests of the kinds that people make. They were fixed before speculation was written: a prompt
// that is changed to suit a drafter measures nothing.

const REWRITING = [
  `Fix the spelling and grammar in this email:

Hi Tom, thanks for you're message last week. I have looked at the report and their are a few things I want to discuss before we send it to the client. The numbers in the second table dont match the ones in the summary, and the chart on page four is missing it's labels. Could we meet on Thursday morning to go threw it together? I am free any time before noon. Best regards, Anna`,

  `Rewrite this paragraph in the past tense:

Every morning Maria walks to the bakery at the end of her street. She buys a loaf of bread and two rolls, and she talks with the baker about the weather. Then she takes the long way home through the park, where the old men play chess under the trees. She feeds the ducks, sits on a bench for a while and reads the newspaper.`,

  `Rewrite this notice so that it sounds more polite:

The water will be turned off on Monday from 9 am to 2 pm because we have to repair a pipe in the basement. Don't use the washing machines or dishwashers during that time. Move your bikes out of the hallway by Sunday evening so the plumbers can get through. If you have a problem with this, call the building office.`,
];

const CODE_EDITING = [
  `Add type hints to this function:

\`\`\`python
def count_words(path, min_length):
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                if len(word) >= min_length:
                    counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)
\`\`\``,

  `Change this code to use const and let instead of var:

\`\`\`javascript
function totalPrice(items, taxRate) {
  var total = 0;
  for (var i = 0; i < items.length; i++) {
    var item = items[i];
    if (item.quantity > 0) {
      total += item.price * item.quantity;
    }
  }
  var tax = total * taxRate;
  return Math.round((total + tax) * 100) / 100;
}
\`\`\``,

  `The withdraw method should raise an error if the balance is too low. Please update the class:

\`\`\`python
class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance
        self.history = []

    def deposit(self, amount):
        self.balance += amount
        self.history.append(("deposit", amount))

    def withdraw(self, amount):
        self.balance -= amount
        self.history.append(("withdraw", amount))
\`\`\``,
];

const OPEN_CHAT = [
  'Why is the sky blue during the day but red at sunset?',
  'I have a free weekend and not much money. What could I do with two small children?',
  'Write a short story about a lighthouse keeper who finds a letter.',
];

export const PROMPTS = {
  rewriting: REWRITING,
  'code editing': CODE_EDITING,
  'open chat': OPEN_CHAT,
} as const;
