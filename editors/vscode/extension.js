// Starts `normgen lsp` for .norm files. The highlighting needs none of this.
const vscode = require("vscode");

let client;

exports.activate = async (context) => {
  const command = vscode.workspace.getConfiguration("normgen").get("command");
  if (!command) return;
  let LanguageClient;
  try {
    ({ LanguageClient } = require("vscode-languageclient/node"));
  } catch (error) {
    if (error.code !== "MODULE_NOT_FOUND") throw error;
    vscode.window.showInformationMessage(
      `For errors and hovers, run "npm install" in ${context.extensionPath} and reload the window. ` +
        `For highlighting alone, leave the setting normgen.command empty.`,
    );
    return;
  }
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "norm" }));
  client = new LanguageClient("normgen", "normgen", { command, args: ["lsp"] }, { documentSelector });
  await client.start();
};

exports.deactivate = () => (client?.isRunning() ? client.stop() : undefined);
