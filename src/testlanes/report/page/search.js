// The search: which texts it covers, and which line of them it shows for a match.

const textsOfFault = (fault) => [fault?.message, fault?.detail];

function textsOfFile(file) {
  const ofAttempt = ({ fault, allowedExit, artifacts }) =>
    [textsOfFault(fault), textsOfFault(allowedExit), artifacts.map(({ path }) => path)];
  return [file.path, file.message, textsOfFault(file.fault), file.attempts.map(ofAttempt)];
}

function textsOfTest(test) {
  const ofTry = ({ message, detail, output }) => [message, detail, output];
  return [nodeidOf(test), test.file.path, test.known, ofTry(test), test.earlier?.map(ofTry)];
}

const joined = (texts) => texts.flat(Infinity).filter(Boolean).join("\n");
const wordsOf = (query = "") => query.toLowerCase().split(/\s+/).filter(Boolean);

/** Says whether an item's texts hold every word. They are joined once, and kept for the next key. */
function hasWords(item, textsOf, words) {
  return words.every((word) => (item.searchText ??= joined(textsOf(item)).toLowerCase()).includes(word));
}

/** Returns the line that shows why an item matches, or "" if its `visible` text shows that. */
function matchingLine(texts, words, visible) {
  const unseen = words.filter((word) => !visible.toLowerCase().includes(word));
  const [longest] = unseen.sort((one, other) => other.length - one.length);
  if (!longest) return "";
  const line = joined(texts).split("\n").find((each) => each.toLowerCase().includes(longest)).trim();
  // A remark is cut at the edge of its column, so the word has to be near its start.
  const at = line.toLowerCase().indexOf(longest);
  return firstLine(at > 60 ? `…${line.slice(at - 30)}` : line);
}
